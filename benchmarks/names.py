"""The real models that benchmarks run."""

RESNET, VIT, SMOLLM = "microsoft/resnet-18", "google/vit-base-patch16-224", "HuggingFaceTB/SmolLM2-135M-Instruct"
