"""Ablates one component of vea-plus at a time, and compares each run with the whole method.

Usage: ablation.py OUTPUT_DIRECTORY [options of `vea run`]. Set the number of passes with
--method-arguments "{passes: 30}".
"""

import sys
from typing import ClassVar

from vea_dist.attacks.methods.vea_plus import VeaPlus
from vea_dist.surrogates.augmentation_base import ModelAugmentation
from vea_dist.surrogates.augmentations import AUGMENTATIONS
from vea_dist.surrogates.gradient_scaling import GradientScaling


class GradientScalingWithExactLayerNorm(GradientScaling):
    convert_layer_norm = ModelAugmentation.convert_layer_norm


AUGMENTATIONS["damping-exact-layer-norm"] = GradientScalingWithExactLayerNorm


class WithoutCrops(VeaPlus):
    recipe_changes: ClassVar = {"uncropped_interval": 1}


class WithoutUncroppedPasses(VeaPlus):
    recipe_changes: ClassVar = {"uncropped_interval": sys.maxsize}


class WithoutLargeSteps(VeaPlus):
    recipe_changes: ClassVar = {"step_fraction": 0}


class WithoutChromaScaling(VeaPlus):
    recipe_changes: ClassVar = {"chroma": 1}


class WithoutPerturbationScaling(VeaPlus):
    recipe_changes: ClassVar = {"perturbation_scale": 1}


class WithoutTemperature(VeaPlus):
    recipe_changes: ClassVar = {"temperature": 1}


class WithoutGradientScaling(VeaPlus):
    @classmethod
    def get_default_augmentations(cls, options, targeted):
        return {"damping": {"scores": 1, "mlp": 1, "residual": 1, "relu": 0}}


class WithoutDetachedStd(VeaPlus):
    @classmethod
    def get_default_augmentations(cls, options, targeted):
        scales = super().get_default_augmentations(options, targeted)["damping"]
        return {"damping-exact-layer-norm": scales}


CLASS_NAMES = ["VeaPlus", *(name for name in list(globals()) if name.startswith("Without"))]

if __name__ == "__main__":
    from vea_dist.cli import main

    output_directory, *argv = sys.argv[1:]
    results = []
    for name in CLASS_NAMES:
        print(f"\n{name}:", flush=True)
        out = f"{output_directory}/{name}"
        options = ["--method", f"{__file__}:{name}", "--out", out]
        if exit_code := main(["run", *argv, *options, "--stages", "prepare", "attack", "evaluate"]):
            sys.exit(exit_code)
        results.append(f"{out}/results.json")
        if len(results) > 1:
            main(["compare", "--results", results[-1], results[0]])
