"""The models that a command names, each loaded, inspected and hashed once."""

import dataclasses
from collections.abc import Iterable

import torch

from vea_dist import rng
from vea_dist.errors import InputError
from vea_dist.image_size import Size, get_height_width
from vea_dist.import_path import hash_source
from vea_dist.models.classifier import (
    Classifier,
    evaluation_mode,
    get_common_class_count,
    wrap_model,
)
from vea_dist.models.defences import TargetSpec
from vea_dist.models.inspection import (
    ModelInfo,
    count_flops,
    hash_weights,
    inspect_model,
    is_quantized,
)
from vea_dist.models.library_layers import uses_only_library_layers
from vea_dist.models.loading import build_model, get_input_size, validate_model_name
from vea_dist.models.probing import compute_gradient_signature, create_probe_images
from vea_dist.models.targets import Target
from vea_dist.options.groups import ModelOptions
from vea_dist.options.model import ModelSpec
from vea_dist.runtime.policy import ExecutionPolicy
from vea_dist.storage import filesystem
from vea_dist.storage.fingerprint_schemas import ModelFingerprint
from vea_dist.storage.json_document import hash_json
from vea_dist.surrogates.verification import check_differentiable


class ModelCache:
    """Models by name. `size` is always the size of the stored images that a model is given."""

    def __init__(self, options: ModelOptions) -> None:
        self.options = options
        self._models: dict[str, Classifier] = {}
        self._weight_hashes: dict[str, str] = {}
        self._infos: dict[tuple[str, Size], ModelInfo] = {}
        self._flops: dict[tuple[str, Size], int] = {}

    def get_spec(self, name: str) -> ModelSpec:
        spec = self.options.models.get(self.parse_target(name).model_name, ModelSpec())
        return spec if self.options.pretrained else dataclasses.replace(spec, pretrained=False)

    def parse_target(self, target: str) -> TargetSpec:
        return TargetSpec(target, tuple(self.options.models))

    def get_base_model_names(self, targets: Iterable[str]) -> list[str]:
        """Return the names of the targets' models, without their defences."""
        return list(dict.fromkeys(self.parse_target(target).model_name for target in targets))

    def validate(self, names: Iterable[str]) -> None:
        """Raise `InputError` for an unknown model or a missing checkpoint, without loading any."""
        for name in self.get_base_model_names(names):
            spec = self.get_spec(name)
            validate_model_name(name, spec, self.options.models)
            if spec.checkpoint and spec.pretrained and not filesystem.is_file(spec.checkpoint):
                raise InputError(f"The checkpoint of {name}, {spec.checkpoint}, does not exist.")

    def load(self, name: str) -> Classifier:
        """Return the model. If `name` has defences, it applies them differentiably."""
        if name not in self._models:
            self._models[name] = self._build(name)
        return self._models[name]

    def _build(self, name: str) -> Classifier:
        if (target := self.parse_target(name)).defences:
            defended = wrap_model(self.load(target.model_name), name)
            defended.defence = target.apply_differentiably
            return defended
        spec = self.get_spec(name)
        path = spec.checkpoint if spec.pretrained else None
        checkpoint = filesystem.read(path) if path else None
        # Random weights are the same on each rank and in each run.
        with rng.seed_global_generators(torch.device("cpu"), name):
            return build_model(name, spec, checkpoint)

    def inspect(self, names: Iterable[str], size: Size) -> dict[str, ModelInfo]:
        """Load the models, and run each on the probe images."""
        infos = {}
        for name in names:
            model = self.load(name)
            if name not in self._weight_hashes:  # before a forward pass can change its buffers
                self._weight_hashes[name] = hash_weights(model)
            if (name, size) not in self._infos:
                self._infos[name, size] = inspect_model(model, self.get_spec(name), size)
            infos[name] = self._infos[name, size]
        return infos

    def get_class_count(self, names: Iterable[str], size: Size) -> int:
        """Return the models' class count. Raise `InputError` if the counts differ."""
        infos = self.inspect(names, size)
        return get_common_class_count({name: info.class_count for name, info in infos.items()})

    def get_common_input_size(self, names: Iterable[str]) -> Size | None:
        """Return the input size that the models state, if they agree on one."""
        names = self.get_base_model_names(names)
        sizes = {get_input_size(name, self.get_spec(name)) for name in names} - {None}
        return sizes.pop() if len(sizes) == 1 else None

    def create_targets(
        self, names: Iterable[str], size: Size, device: torch.device
    ) -> dict[str, Target]:
        """Return each model behind its defences. A module in memory stays on its own device."""
        targets = {}
        for name in names:
            target_spec = self.parse_target(name)
            model_name = target_spec.model_name
            info, model = self.inspect([model_name], size)[model_name], self.load(model_name)
            is_movable = self.get_spec(model_name).instance is None and not is_quantized(model)
            if device.type != "cpu" and is_movable:
                model.to(device)
            targets[name] = Target(model, target_spec, info.is_randomized)
        return targets

    def is_differentiable(self, name: str, size: Size) -> bool:
        """Return whether autograd reaches the image. The gradient may still be zero."""
        self.inspect([name], size)
        model, image = self.load(name), create_probe_images(*get_height_width(size))[:1]
        try:
            with (
                _create_probe_policy(model).deterministic_context(),
                evaluation_mode(model),
            ):
                check_differentiable(model, image, name)
        except InputError:
            return False
        return True

    def count_flops(self, name: str, size: Size) -> int:
        if (name, size) not in self._flops:
            self._flops[name, size] = count_flops(self.load(name), size)
        return self._flops[name, size]

    def get_fingerprints(self, names: Iterable[str], size: Size) -> dict[str, ModelFingerprint]:
        """Identify each name's model. Its defences are identified by the name itself."""
        fingerprints = {}
        for full_name in names:
            name = self.parse_target(full_name).model_name
            info = self.inspect([name], size)[name]
            model, spec = self.load(name), self.get_spec(name)
            dtypes = {weight.dtype for weight in model.parameters()}
            fingerprints[full_name] = ModelFingerprint(
                weights=self._weight_hashes[name],
                size=model.size,
                mean=[round(value, 6) for value in model.mean.flatten().tolist()],
                std=[round(value, 6) for value in model.std.flatten().tolist()],
                channels=model.channels,
                class_offset=model.class_offset,
                arguments=hash_json(repr(spec.arguments)),
                signature=info.signature,
                low_precision=is_quantized(model) or bool(dtypes & {torch.half, torch.bfloat16}),
                parameter_count=sum(weight.numel() for weight in model.parameters()),
                source=hash_source(None if spec.instance is None else model.net, spec.module),
            )
        return fingerprints

    def get_surrogate_fingerprints(
        self, names: Iterable[str], size: Size
    ) -> dict[str, ModelFingerprint]:
        """Like `get_fingerprints`, with the gradient of each model that has the user's code."""
        fingerprints, image = (
            self.get_fingerprints(names, size),
            create_probe_images(*get_height_width(size))[:1],
        )
        for name, fingerprint in fingerprints.items():
            model = self.load(name)
            if fingerprint.signature and not uses_only_library_layers(model):
                with _create_probe_policy(model).deterministic_context():
                    fingerprint.gradient_signature = compute_gradient_signature(model, image)
        return fingerprints

    def list_qualifiers(self, names: Iterable[str]) -> list[str]:
        """Return the marks for the options that make a result on these models unrepresentative."""
        qualifiers = {
            "random weights": not all(self.get_spec(name).pretrained for name in names),
            "allow_chance": self.options.allow_chance,
            "ignore_labels": getattr(self.options, "ignore_labels", False),
        }
        return [qualifier for qualifier, applies in qualifiers.items() if applies]


def _create_probe_policy(model: Classifier) -> ExecutionPolicy:
    """Return the policy for a probe of the gradient, which may have no deterministic kernel."""
    return ExecutionPolicy(model.mean.device, "32", deterministic=False)
