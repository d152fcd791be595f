import numpy as np
import soundfile
from conftest import quick_config

from pmam_plugin import Detector, pipeline

SAMPLE_RATE = 16_000


def noise_with_a_tone(rng, seconds, onset=None):
    sound = rng.normal(0, 0.02, seconds * SAMPLE_RATE)
    if onset is not None:
        tone = 0.2 * np.sin(2 * np.pi * 2000 * np.arange(SAMPLE_RATE // 2) / SAMPLE_RATE)
        sound[round(onset * SAMPLE_RATE) :][: len(tone)] += tone
    return sound


def test_a_class_is_learned_from_tags_on_long_recordings_alone(tmp_path):
    """The tone is in one of a tagged recording's ten clips. Giving each clip the tag would score the noise 0.75."""
    rng, rows = np.random.default_rng(0), ["filename\tevent_labels"]
    (tmp_path / "audio").mkdir()
    for number in range(8):
        onset = rng.integers(10) + rng.uniform(0, 0.5) if number < 6 else None
        soundfile.write(tmp_path / f"audio/{number}.wav", noise_with_a_tone(rng, 10, onset), SAMPLE_RATE)
        rows.append(f"{number}.wav\t{'' if onset is None else 'Tone'}")
    (tmp_path / "weak.tsv").write_text("\n".join(rows))
    (tmp_path / "data.yaml").write_text("data: {weak_folder: audio, weak_tsv: weak.tsv, audio_max_len: 1}")
    config = quick_config(
        "model={cnn: null, tagging_branch: false, width: 16, context: {blocks: 1}, backbone: {options: {layers: 0}}}",
        "pretrain.iterations=0",
        "finetune={batch: {weak: 20}, head: {epochs: 0}, augment: {mixup: 0}, ema: 0.8}",
        "finetune.full={epochs: 2, steps_per_epoch: 60, decay_epochs: 1, warmup_epochs: 0.1, consistency: 0}",
        "finetune.full={rate: 3.0e-3, classifier_rate: 1.0e-2}",
        "decode={temperature: 1, clip_score: ignore}",
    )
    pipeline.run(config, tmp_path / "data.yaml", tmp_path / "run")
    detector = Detector.load(tmp_path / "run", "cpu", "fp32")
    background, tone = (detector.scores(noise_with_a_tone(rng, 1, onset), SAMPLE_RATE).values for onset in (None, 0.2))
    assert background.max() < 0.2
    assert tone[6:17].mean() > 0.7
