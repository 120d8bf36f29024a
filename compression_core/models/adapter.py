"""A PEFT LoRA adapter, and merging it onto its base model's weights."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from compression_core.errors import InputError
from compression_core.models.config import ADAPTER_CONFIG, head_kind, head_outputs, label_names, read_json
from compression_core.models.families import WORD_EMBEDDINGS, Family
from compression_core.models.location import Location
from compression_core.models.weights import (
    ADAPTER_FILES,
    PRETRAINING_HEADS,
    Shapes,
    StoredWeights,
    as_float32,
    read_arrays,
)

_HEADS = {"SEQ_CLS": "SequenceClassification", "TOKEN_CLS": "TokenClassification", "QUESTION_ANS": "QuestionAnswering"}
# The settings that the merge follows, or that the adapter's weights show, or that matter only in training.
# Any other that is turned on is a variant of LoRA with arithmetic of its own.
_KNOWN = (
    *("peft_type", "peft_version", "task_type", "auto_mapping", "base_model_name_or_path", "revision"),
    *("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora", "lora_bias", "bias"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save"),
    *("inference_mode", "lora_dropout", "init_lora_weights", "eva_config", "ensure_weight_tying", "merge_weights"),
    *("megatron_core", "qalora_group_size", "runtime_config"),
    "fan_in_fan_out",  # PEFT turns it off for linear layers, and these families have no others
)
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")  # the rest change the base's weights
_LORA_PART = re.compile(r"(.+)\.lora_(?:embedding_)?(A|B|B\.bias|magnitude_vector)(?:\.weight)?")
_LABEL_KEYS = ("id2label", "label2id", "num_labels", "num_classes", "problem_type")


@dataclass(frozen=True)
class Adapter:
    """An adapter's folder and settings."""

    location: Location
    settings: Mapping[str, Any]  # of adapter_config.json

    @property
    def file(self) -> Path:
        return self.location.weight_files()[0]

    def shapes(self, *, may_download: bool) -> Shapes:
        """Return the shapes of its weights, by their names in the model."""
        return {_in_model(name): shape for name, shape in self.location.shapes(may_download=may_download).items()}

    def adapted(self, config: Mapping[str, Any], shapes: Shapes, family: Family, *, own: bool) -> dict[str, Any]:
        """Return the config of the merged model, from its `own` or from the base model's."""
        result = dict(config)
        if kind := _HEADS.get(self.settings.get("task_type") or ""):
            result["architectures"] = [f"{family.classes}For{kind}"]
        elif named := (self.settings.get("auto_mapping") or {}).get("base_model_class"):
            result["architectures"] = [named]
        same_size = head_outputs(shapes) in (None, len(label_names(config)))
        if not own and not (head_kind(result) == head_kind(config) and same_size):  # the names are another head's
            result = {key: value for key, value in result.items() if key not in _LABEL_KEYS}
        if table := next((name for name in shapes if name.endswith(WORD_EMBEDDINGS)), None):
            result["vocab_size"] = shapes[table][0]  # tokens may have been added for the adapter
        return result

    def merged(self, base: StoredWeights, family: Family) -> StoredWeights:
        """Return the base model's weights, with the adapter's in their place or added to them."""
        # The backbone's weights get one prefix, whether or not the base model and the adapter have it.
        prefix = f"{family.backbone_name}."
        weights = {prefix + name: array for name, array in base.bare.items()} | base.head

        def key_of(name: str) -> str:
            name = family.renamed(name)
            return prefix + name if name in base.bare else name

        layers: dict[str, dict[str, np.ndarray]] = {}
        for stored, array in read_arrays(self.file).items():
            name = _in_model(stored)
            if ".original_module." in name or name.startswith(PRETRAINING_HEADS):
                continue
            if part := _LORA_PART.fullmatch(name):
                layers.setdefault(part[1], {})[part[2]] = as_float32(array)
                continue
            key = key_of(name)  # a whole weight: of `modules_to_save`, a bias, or a resized embedding matrix
            if "lora_" in name or (key.startswith(prefix) and key not in weights and ".pooler." not in key):
                raise self._misfit(stored)
            weights[key] = array if "embeddings." in key else array.T
        for layer, parts in layers.items():
            try:
                self._add_update(weights, key_of(f"{layer}.weight"), layer, parts)
            except (KeyError, ValueError):
                raise self._misfit(layer) from None
        return StoredWeights.split(weights, prefix)

    def _add_update(self, weights: dict[str, np.ndarray], key: str, layer: str, parts: dict[str, np.ndarray]) -> None:
        """Add one layer's low-rank update to the weight `key`, and to its bias."""
        patterns = (self.settings.get("alpha_pattern") or {}).items()
        matches = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", layer))
        alpha, rank = next(matches, self.settings.get("lora_alpha", 8)), len(parts["A"])
        scale = float(alpha / (math.sqrt(rank) if self.settings.get("use_rslora") else rank))
        weights[key] = as_float32(weights[key]) + scale * (parts["B"] @ parts["A"]).T
        if self.settings.get("use_dora"):
            weights[key] *= parts["magnitude_vector"] / np.linalg.norm(weights[key], axis=0)
        if "B.bias" in parts:
            bias = key.removesuffix("weight") + "bias"
            weights[bias] = as_float32(weights[bias]) + scale * parts["B.bias"]

    def _misfit(self, name: str) -> InputError:
        return InputError(
            f"{self.file}: {name} does not fit the base model {self.settings['base_model_name_or_path']}; "
            f"set base_model_name_or_path in {ADAPTER_CONFIG} to the model that the adapter was trained on"
        )


def read_adapter(location: Location) -> Adapter | None:
    """Return the adapter in a folder, if there is one. Only what merges as plain LoRA or DoRA is accepted."""
    path = location.folder / ADAPTER_CONFIG
    if not path.is_file():
        return None
    settings = read_json(path)
    unsupported = {
        "peft_type": settings.get("peft_type") != "LORA",
        "task_type": settings.get("task_type") not in (*_HEADS, "FEATURE_EXTRACTION", None),
        "init_lora_weights": settings.get("init_lora_weights", True) not in _PLAIN_STARTS,
        **{key: value for key, value in settings.items() if key not in _KNOWN},
    }
    if key := next((key for key, found in unsupported.items() if found), None):
        raise InputError(
            f"{path}: {key} = {json.dumps(settings.get(key))} is not supported; merge the adapter with PEFT's "
            "merge_and_unload(), save the result in a folder of its own, and pass that"
        )
    if not settings.get("base_model_name_or_path"):
        raise InputError(f"{path} names no base model; set its base_model_name_or_path")
    return Adapter(replace(location, weight_names=ADAPTER_FILES), settings)


def _in_model(name: str) -> str:
    """Return the name of an adapter's weight without the layers that PEFT wraps around the model's."""
    return re.sub(r"^base_model\.model\.|\.base_layer(?=\.)|\.modules_to_save(\.default)?(?=\.)", "", name)
