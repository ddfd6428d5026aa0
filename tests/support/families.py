"""Small, untrained members of the model families that must compile, each with a batch of inputs."""

import torch
import transformers
from torch import nn
from torch.nn import functional

from tests.support.networks import Function, with_statistics

TEXT = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 1, "intermediate_size": 32, "initializer_range": 0.3}


def images(size=16, channels=3):
    return {"x": torch.randn(4, channels, size, size)}


def tokens():
    mask = torch.arange(9) < torch.tensor([[9], [5], [7], [2]])
    return {"input_ids": torch.randint(50, (4, 9)), "attention_mask": mask.long()}


def resnet50():
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1], num_labels=10)
    return with_statistics(transformers.ResNetForImageClassification(config)), {"pixel_values": images(32)["x"]}


def vgg():
    stages = [[nn.Conv2d(n, 8, 3, padding=1), nn.ReLU(True), nn.MaxPool2d(2)] for n in (3, 8)]
    head = [nn.AdaptiveAvgPool2d(3), nn.Flatten(), nn.Linear(72, 16), nn.ReLU(True), nn.Dropout(), nn.Linear(16, 10)]
    return Function(lambda m, x: m.all(x), all=nn.Sequential(*stages[0], *stages[1], *head)), images()


def mobilenet():
    def block(n, m, size, activation, groups=1):
        return nn.Sequential(nn.Conv2d(n, m, size, 1, size // 2, groups=groups), nn.BatchNorm2d(m), activation)

    def excite(gate):
        return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(16, 4, 1), nn.ReLU(), nn.Conv2d(4, 16, 1), gate)

    def forward(m, x):
        x = m.stem(x)
        y = m.depthwise(m.expand(x))
        y = y * m.hard_excite(y)
        return m.head((x + m.project(m.excite(y) * y)).mean((2, 3)))

    model = Function(
        forward,
        stem=block(3, 8, 3, nn.Hardswish()),
        expand=block(8, 16, 1, nn.ReLU6()),
        depthwise=block(16, 16, 3, nn.SiLU(), 16),
        hard_excite=excite(nn.Hardsigmoid()),
        excite=excite(nn.Sigmoid()),
        project=block(16, 8, 1, nn.Identity()),
        head=nn.Linear(8, 10),
    )
    return with_statistics(model), images()


def swin():
    config = transformers.SwinConfig(
        image_size=16, patch_size=2, embed_dim=8, depths=[2, 1], num_heads=[2, 2], window_size=4, initializer_range=0.3
    )
    model = transformers.SwinForImageClassification(config)
    for name, parameter in model.named_parameters():
        if "position_bias" in name:
            parameter.data.normal_()
    return model, {"pixel_values": images()["x"]}


def bert():
    return transformers.BertForSequenceClassification(transformers.BertConfig(num_attention_heads=2, **TEXT)), tokens()


def llama():
    config = transformers.LlamaConfig(num_attention_heads=4, num_key_value_heads=2, use_cache=False, **TEXT)
    return transformers.LlamaForCausalLM(config), tokens()


def gpt2():
    config = transformers.GPT2Config(
        vocab_size=50,
        n_embd=16,
        n_layer=1,
        n_head=2,
        initializer_range=0.3,
        use_cache=False,
        bos_token_id=0,
        eos_token_id=0,
    )
    config._attn_implementation = "eager"
    return transformers.GPT2LMHeadModel(config), tokens()


def encoder():
    layer = nn.TransformerEncoderLayer(16, 2, 32, activation="gelu", batch_first=True, norm_first=True)
    model = nn.TransformerEncoder(layer, 1, nn.LayerNorm(16), enable_nested_tensor=False)
    return model, {"src": torch.randn(4, 9, 16), "src_key_padding_mask": tokens()["attention_mask"] == 0}


def unet():
    def forward(m, x):
        skip = functional.leaky_relu(m.first(x), 0.1)
        up = functional.mish(m.norm(m.up(m.down(skip).relu())))
        wide = m.spread(torch.cat([skip, up], 1))
        return m.line(wide.flatten(2)[..., :40])

    model = Function(
        forward,
        first=nn.Conv2d(3, 4, 3, padding=1),
        down=nn.Conv2d(4, 6, 2, 2),
        up=nn.ConvTranspose2d(6, 4, 3, 2, 1, 1),
        norm=nn.GroupNorm(2, 4),
        spread=nn.ConvTranspose2d(8, 6, (2, 3), (3, 1), (2, 0), (1, 0), groups=2, dilation=(1, 2)),
        line=nn.ConvTranspose1d(6, 2, 4, 2, 1),
    )
    return model, images(8)


def einsum():
    def forward(m, x):
        q, k, v = torch.einsum("bnd,dshe->sbhne", x, m.qkv)
        weights = torch.einsum("bhne,bhme->bhnm", q, k).softmax(-1)
        return torch.einsum("bhne,hed->bnd", torch.einsum("bhnm,bhme->bhne", weights, v), m.out)

    return Function(forward, qkv=torch.randn(8, 3, 2, 4) / 3, out=torch.randn(2, 4, 8)), {"x": torch.randn(4, 6, 8)}


def videomae():
    sizes = {"image_size": 8, "patch_size": 4, "num_frames": 4, "num_attention_heads": 2}
    config = transformers.VideoMAEConfig(**sizes, **{key: x for key, x in TEXT.items() if key != "vocab_size"})
    return transformers.VideoMAEForVideoClassification(config), {"pixel_values": torch.randn(4, 4, 3, 8, 8)}


def rt_detr():
    backbone = transformers.RTDetrResNetConfig(
        embedding_size=8, hidden_sizes=[8, 8], depths=[1, 1], layer_type="basic", out_indices=[1, 2]
    )
    sizes = {
        f"{part}_{key}": n for part in ("encoder", "decoder") for key, n in (("ffn_dim", 8), ("attention_heads", 2))
    }
    sizes |= {"encoder_in_channels": [8, 8], "decoder_in_channels": [8, 8], "encoder_hidden_dim": 8, "d_model": 8}
    sizes |= {"feat_strides": [4, 8], "num_feature_levels": 2, "encode_proj_layers": [1], "decoder_layers": 1}
    config = transformers.RTDetrConfig(backbone_config=backbone, num_queries=3, initializer_range=0.3, **sizes)
    return with_statistics(transformers.RTDetrForObjectDetection(config)), {"pixel_values": images(32)["x"]}


class Dlrm(nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleList(nn.EmbeddingBag(20, 8, mode=mode) for mode in ("sum", "sum", "mean"))
        self.bottom, self.top = nn.Linear(5, 8), nn.Sequential(nn.Linear(14, 8), nn.ReLU(), nn.Linear(8, 1))

    def forward(self, dense, sparse):
        x = self.bottom(dense).relu()
        features = torch.stack([x, *(table(sparse[:, i]) for i, table in enumerate(self.tables))], 1)
        pairs = (features @ features.mT)[:, *torch.tril_indices(4, 4, -1)]
        return self.top(torch.cat([x, pairs], 1)).sigmoid()


def dlrm():
    return Dlrm(), {"dense": torch.randn(4, 5), "sparse": torch.randint(20, (4, 3, 2))}


FAMILIES = [resnet50, vgg, mobilenet, swin, bert, llama, gpt2, encoder, unet, einsum, videomae]
