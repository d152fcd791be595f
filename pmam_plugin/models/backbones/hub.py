"""Pretrained transformers models, from the Hugging Face hub or a folder."""

from typing import Any

from safetensors import SafetensorError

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
