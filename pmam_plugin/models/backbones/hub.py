"""Pretrained transformers and timm models, from the Hugging Face hub or a folder."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import nn

from pmam_plugin.errors import InputError, some_of

# The commits of the default models, so that an upload by their owners does not change what a preset starts from.
REVISIONS = {
    "MIT/ast-finetuned-audioset-10-10-0.4593": "f826b80d28226b62986cc218e5cec390b1096902",
    "openai/whisper-tiny": "169d4a4341b33bc18d8881c4b69c2e104e1cc0af",
    "timm/efficientnet_b0.ra_in1k": "1b5383e5f79cc0f7fc067e372f8f26a5fa73f26a",
    "timm/resnet18.a1_in1k": "491b427b45c94c7fb0e78b5474cc919aff584bbf",
}


@contextmanager
def hub_errors(name: str, wanted: str, *, offline: str) -> Iterator[None]:
    """Turn any failure to download or read the model `name` into one `InputError`.

    `wanted` says what kind of model it is, and `offline` how to use a copy of its folder, as in "pass X=FOLDER".
    """
    try:
        yield
    except Exception as error:  # the hub's client passes on the errors of httpx and xet, which share no base class
        cause = f"{type(error).__name__}: {error}".splitlines()[0].rstrip(".")
        advice = f" If the download keeps failing, copy the model's folder to this machine and {offline}."
        raise InputError(f"{name}: cannot load {wanted} ({cause}).{'' if Path(name).is_dir() else advice}") from error


def load_transformers_model(class_name: str, name: str) -> Any:
    """Like `from_pretrained`, but weights that the file lacks are an error instead of being left random."""
    import transformers

    transformers.logging.disable_progress_bar()
    kind = getattr(transformers, class_name)
    with hub_errors(name, f"this {class_name}", offline="pass model.backbone.weights=FOLDER"):
        model, report = kind.from_pretrained(name, revision=REVISIONS.get(name, "main"), output_loading_info=True)
    if report["missing_keys"]:
        raise InputError(f"{name}: not a whole {class_name}; it lacks {some_of(sorted(report['missing_keys']))}.")
    return model


def load_timm_weights(module: nn.Module, name: str, *, setting: str) -> None:
    """Load all that `module` has from the timm model of that hub `name`, or in that folder.

    A convolution with one input channel gets the sum of the three colours' kernels, and so takes a grey picture.
    An error tells the user to name a folder with `setting`.
    """
    from huggingface_hub import hf_hub_download

    file, revision = "model.safetensors", REVISIONS.get(name)
    with hub_errors(name, "this timm model", offline=f"pass {setting}=FOLDER"):
        path = Path(name, file) if Path(name).is_dir() else hf_hub_download(name, file, revision=revision)
        published = load_file(path)
        state = {key: published[key] for key in module.state_dict()}
        for key, own in module.state_dict().items():
            if own.ndim == 4 and own.shape[1] == 1 and state[key].shape[1] == 3:
                state[key] = state[key].sum(1, keepdim=True)
        module.load_state_dict(state)
