"""Corpora of tones in noise, at any scale of time and frequency, and a quick `small` for them."""

import numpy as np
import soundfile

from pmam_plugin.config import load_config
from pmam_plugin.corpus.data_file import Source, write_data_file
from pmam_plugin.labels.desed import write_strong
from pmam_plugin.labels.events import Event


def tone_corpus(folder, pitches, event_seconds, sample_rate, *, counts=None, events=6, pitch_spread=1.01):
    """`pitches` are by class. A recording has `events` tones, with at least three times their length between them."""
    rng = np.random.default_rng(0)
    length = round(event_seconds * sample_rate)
    time = np.arange(length) / sample_rate
    sources = {}
    for split, count in (counts or {"strong": 6, "synth_val": 3, "test": 3}).items():
        (folder / split).mkdir(parents=True)
        labels = {}
        for number in range(count):
            audio = rng.normal(0, 0.02, 6 * length * events)
            labels[f"{number}.wav"] = []
            for place in range(events):
                name = list(pitches)[(number + place) % len(pitches)]
                start = 6 * length * place + length + rng.integers(2 * length)
                pitch = pitches[name] * pitch_spread ** rng.uniform(-1, 1)
                audio[start : start + length] += 0.2 * np.sin(2 * np.pi * pitch * time) * np.hanning(length) ** 0.2
                labels[f"{number}.wav"].append(Event(start / sample_rate, (start + length) / sample_rate, name))
            soundfile.write(folder / split / f"{number}.wav", audio, sample_rate)
        sources[split] = Source(folder / split, "none")
        if split != "unlabeled":
            write_strong(folder / f"{split}.tsv", labels)
            sources[split] = Source(folder / split, "strong", folder / f"{split}.tsv")
    return write_data_file(folder, sources)


def timm_folder(folder):
    """timm's EfficientNet-B0 with random weights, saved as its hub repository has them."""
    import timm
    from safetensors.torch import save_file

    save_file(timm.create_model("efficientnet_b0").state_dict(), folder / "model.safetensors")
    return folder


def quick_small(weights, *overrides):
    quick = [
        f"model.backbone={{weights: {weights}, options: {{bands: 32}}}}",
        "pretrain={steps_per_epoch: 2, batch_size: 2, prototypes: {count: 4, sample_frames: 500, pca: 8}}",
        "finetune={full: {epochs: 1, steps_per_epoch: 2, decay_epochs: 0.7}, batch: {strong: 2, synth: 2}, ema: 0.8}",
        "report=false",
        "runtime={gpus: 0, precision: fp32}",
    ]
    return load_config("small", [*quick, *overrides])
