"""Pretrained transformers and timm models, from the Hugging Face hub or a folder."""

from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn

from pmam_plugin.errors import InputError, some_of


def load_transformers_model(class_name: str, name: str) -> Any:
    """Like `from_pretrained`, but weights that the file lacks are an error instead of being left random."""
    import transformers

    transformers.logging.disable_progress_bar()
    try:
        model, report = getattr(transformers, class_name).from_pretrained(name, output_loading_info=True)
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        raise InputError(
            f"{name}: cannot load a {class_name} ({str(error).splitlines()[0]}) Without a network, copy the "
            "model's folder to this machine and pass model.backbone.weights=FOLDER."
        ) from error
    if report["missing_keys"]:
        raise InputError(f"{name}: not a whole {class_name}; it lacks {some_of(sorted(report['missing_keys']))}.")
    return model


def load_timm_weights(module: nn.Module, name: str, *, setting: str) -> None:
    """Load all that `module` has from the timm model of that hub `name`, or in that folder.

    A convolution with one input channel gets the sum of the three colours' kernels, and so takes a grey picture.
    An error tells the user to name a folder with `setting`.
    """
    from huggingface_hub import hf_hub_download

    file = "model.safetensors"
    try:
        published = load_file(Path(name, file) if Path(name).is_dir() else hf_hub_download(name, file))
        state = {key: published[key] for key in module.state_dict()}
        for key, own in module.state_dict().items():
            if own.ndim == 4 and own.shape[1] == 1 and state[key].shape[1] == 3:
                state[key] = state[key].sum(1, keepdim=True)
        module.load_state_dict(state)
    except (OSError, KeyError, ValueError, RuntimeError, SafetensorError) as error:
        raise InputError(
            f"{name}: cannot load this timm model ({str(error).splitlines()[0]}). Without a network, copy the "
            f"model's folder to this machine and pass {setting}=FOLDER."
        ) from error
