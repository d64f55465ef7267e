"""Folders that transformers or peft wrote. Their JSON files decide the outputs too, and their names may be others."""

import json
import re
from pathlib import Path
from typing import Any

from torch import nn

from accel_train.base.errors import UserError, shortlist
from accel_train.base.name_globs import plain_name

OF_ADAPTER = ("peft_type", "lora_alpha", "alpha", "use_rslora", "alpha_pattern", "layer_replication")
CHANGES_BASE = re.compile("pissa|olora|corda|loftq")
"""These initialisations take the adapter out of the base's weights, so it fits no other base."""
OF_NETWORK = re.compile(r"act(ivation)?(_f\w+)?$|rope|eps(ilon)?$|heads?$|window|scal(e|ing)|softcap|experts_per_tok")
"""Settings that change the outputs, and no tensor's shape."""


def as_its_library_loads(
    model: nn.Module, source: Path, stored: dict[str, Any], accepts_changes: bool = False
) -> dict[str, Any]:
    """The stored tensors under the model's names. It refuses settings under which they would give other outputs."""
    folder = source if source.is_dir() else source.parent
    is_whole_folder = source.is_dir() or source.name.startswith(("adapter_model.", "model.", "pytorch_model."))
    if not is_whole_folder:
        return stored
    adapter, network = _read(folder / "adapter_config.json"), _read(folder / "config.json")
    owners = [m for m in model.modules() if _model_type(m) and _model_type(m) == network.get("model_type")]
    changes = _adapter_changes(model, adapter) if adapter else _network_changes(owners[0], folder) if owners else []
    if changes and not accepts_changes:
        raise UserError(
            f"The weights {source} were saved with other settings than build_model gives, and would give other "
            f"outputs (saved -> built): {shortlist(changes)}. Build the model with the saved ones, or load it there "
            "with from_pretrained. If the change is meant, add --accept-changes."
        )
    return _converted(owners[0], folder, stored) if owners and not adapter else stored


def without_adapters_base(missing: list[str], model: nn.Module, source: Path) -> list[str]:
    """A peft folder holds the adapter alone. The frozen rest is what `build_model` gives, and so is not missing."""
    if not (source / "adapter_config.json").is_file() and not source.name.startswith("adapter_model."):
        return missing
    trainable = {plain_name(name) for name, parameter in model.named_parameters() if parameter.requires_grad}
    return [name for name in missing if name in trainable or "default" in name.split(".")]


def _read(path: Path) -> dict[str, Any]:
    try:
        settings = json.loads(path.read_bytes()) if path.is_file() else {}
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON ({error}). Copy or download it again.") from None
    return settings if isinstance(settings, dict) else {}


def _model_type(module: nn.Module) -> str | None:
    is_of_transformers = hasattr(type(module), "from_pretrained") and hasattr(type(module), "config_class")
    return getattr(vars(module).get("config"), "model_type", None) if is_of_transformers else None


def _adapter_changes(model: nn.Module, saved: dict[str, Any]) -> list[str]:
    adapted = [module for module in model.modules() if getattr(module, "peft_config", None)]
    if not adapted:
        return []
    configs: Any = adapted[0].peft_config
    built = json.loads(json.dumps(configs.get("default", next(iter(configs.values()))).to_dict(), default=list))
    names = [name for name in OF_ADAPTER if name in saved and name in built]
    if any(CHANGES_BASE.match(str(own.get("init_lora_weights"))) for own in (saved, built)):
        names.append("init_lora_weights")
    return [
        f"{name} {saved.get(name)} -> {built[name]}" for name in names if (saved.get(name) or 0) != (built[name] or 0)
    ]


def _network_changes(owner: Any, folder: Path) -> list[str]:
    saved, built = type(owner.config).from_pretrained(folder).to_dict(), owner.config.to_dict()
    names = [name for name in saved if name in built and OF_NETWORK.search(name) and not name.startswith("summary")]
    return [f"{name} {saved[name]} -> {built[name]}" for name in names if saved[name] != built[name]]


def _converted(owner: Any, folder: Path, stored: dict[str, Any]) -> dict[str, Any]:
    """transformers renames and joins some tensors as it loads, like a mixture's experts."""
    prefix = f"{owner.base_model_prefix}."
    own, given = ({name.removeprefix(prefix) for name in names} for names in (owner.state_dict(), stored))
    inner = {name.partition(".")[0] for name in own} & {name.partition(".")[0] for name in given}
    if not all(any(name.partition(".")[0] in inner for name in names) for names in (own - given, given - own)):
        return stored
    loaded, report = type(owner).from_pretrained(
        folder, config=owner.config, output_loading_info=True, ignore_mismatched_sizes=True
    )
    lacking = {*report["missing_keys"], *(key if isinstance(key, str) else key[0] for key in report["mismatched_keys"])}
    converted = {name: tensor for name, tensor in loaded.state_dict().items() if name not in lacking}
    return converted | {name: stored[name] for name in report["unexpected_keys"] if name in stored}
