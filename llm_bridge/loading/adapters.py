"""Put a PEFT adapter onto its base model."""

import warnings
from typing import Any

from safetensors import safe_open

from llm_bridge.loading.hub import Location, local_file
from stats.errors import InputError

_WEIGHTS = "adapter_model.safetensors"
_TASKS = (None, "CAUSAL_LM", "FEATURE_EXTRACTION")


def with_adapter(base: Any, name: str, place: Location) -> Any:
    """The adapter stays apart from the base's weights, since half precision would round a merged
    one away."""
    from peft import PeftConfig, PeftModel  # it takes seconds to import

    weights = local_file(place, _WEIGHTS)
    if weights is None:
        raise InputError(
            f"The adapter {name} has no {_WEIGHTS}, and pickled weights (.bin) are never opened. "
            "If you trust those, load them with peft, call save_pretrained, and name that folder."
        )
    try:
        config = PeftConfig.from_pretrained(str(weights.parent))
    except (KeyError, TypeError) as error:
        raise InputError(f"peft does not know the kind of the adapter {name}: {error}") from error
    if config.task_type not in _TASKS:
        raise InputError(
            f"The adapter {name} was trained for {config.task_type}, whose head is not that of a "
            "language model. Name an adapter of a language model."
        )
    # An adapter of a model without a head names its layers from the trunk on.
    with safe_open(weights, "pt") as file:
        names = file.keys()
    prefixes = tuple(f"base_model.model.{name}." for name, _ in base.named_children())
    is_of_trunk = config.task_type != "CAUSAL_LM" and not config.is_prompt_learning
    is_of_trunk = is_of_trunk and not any(name.startswith(prefixes) for name in names)
    target = base.base_model if is_of_trunk else base
    # peft would only warn, and leave those parts of the adapter as they were initialised.
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Found missing adapter keys")
        try:
            adapted = PeftModel.from_pretrained(
                target, str(weights.parent), config=config, torch_device=str(base.device)
            )
        except UserWarning as warning:
            raise InputError(
                f"The adapter {name} does not fit its base: {warning!s:.200}"
            ) from None
    return base if is_of_trunk else adapted  # the trunk is changed in place
