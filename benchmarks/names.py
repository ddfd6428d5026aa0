"""The real models that benchmarks run."""

RESNET, RESNET_50, VIT = "microsoft/resnet-18", "microsoft/resnet-50", "google/vit-base-patch16-224"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
