"""Small classifiers of transformers, built without downloads."""

import torch
import transformers
from torch import nn

from support.models import CLASSES, SIZE

VIT_CONFIG = {
    "image_size": SIZE,
    "patch_size": 8,
    "hidden_size": 32,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "layer_norm_eps": 1e-6,
    "num_labels": CLASSES,
}


def build_transformers_vit(class_name="ViTForImageClassification", **changes):
    model_class = getattr(transformers, class_name)
    torch.manual_seed(0)
    net = model_class(model_class.config_class(**VIT_CONFIG | changes))
    for weight in net.parameters():  # the default initialisation gives uniform attention
        nn.init.normal_(weight, std=0.3)
    return net.eval()
