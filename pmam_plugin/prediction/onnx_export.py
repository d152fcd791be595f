"""A detector as one ONNX file, from a waveform of any length to its frame scores."""

import contextlib
import importlib.util
import json
import logging
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from string import Template
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn

from pmam_plugin.errors import InputError, PmamError
from pmam_plugin.files import replacing
from pmam_plugin.kernels.switch import speedups
from pmam_plugin.prediction.detector import Detector
from pmam_plugin.prediction.scorer import Scorer, decode
from pmam_plugin.version import __version__

if TYPE_CHECKING:
    import onnx

EXPORT_FORMAT = 1
OPSET = 18
TOLERANCE = 1e-3

# What windows.py does, in ONNX's own syntax. `Network` stands for the traced network, which scores one window at a
# time, so that its memory does not grow with the recording. Each frame is taken from the last window that begins its
# step, and faded in from the window before. Names have two words, as those of the traced network do not.
SLIDING_WINDOWS = Template("""
detector (float[samples] audio) => (float[frames, $classes] scores)
<int64 the_zero = {0}, int64 the_one = {1}, int64[1] first_axis = {0}, int64[1] second_axis = {1},
 int64 frame_samples = {$hop}, int64 window_frames = {$frames}, int64[1] window_samples = {$samples},
 int64 window_step = {$step}, int64[2] window_padding = {0, $samples}, int64[2] by_class = {-1, $classes},
 float fade_frames = {$fade}, float frame_middle = {0.5}, float whole_weight = {1.0}>
{
    sample_count = Size(audio)
    last_sample = Sub(sample_count, the_one)
    last_frame = Div(last_sample, frame_samples)
    frame_count = Add(last_frame, the_one)
    spare_frames = Sub(frame_count, window_frames)
    last_start = Max(spare_frames, the_zero)
    start_limit = Add(last_start, window_step)
    even_starts = Range(the_zero, start_limit, window_step)
    window_starts = Min(even_starts, $latest_start)
    padded_audio = Pad(audio, window_padding)
    window_places = Range(the_zero, window_frames, the_one)
    scores_by_window = Scan<num_scan_inputs = 1,
        body = window (int64 window_start) => (float[$frames, $classes] window_scores) {
        start_sample = Mul(window_start, frame_samples)
        slice_from = Unsqueeze(start_sample, first_axis)
        slice_to = Add(slice_from, window_samples)
        window_audio = Slice(padded_audio, slice_from, slice_to)
        own_frames = Add(window_places, window_start)
        window_valid = Less(own_frames, frame_count)
        window_scores = Network(window_audio, window_valid)
    }>(window_starts)
    all_rows = Reshape(scores_by_window, by_class)

    frame_numbers = Range(the_zero, frame_count, the_one)
    window_count = Size(window_starts)
    last_window = Sub(window_count, the_one)
    step_numbers = Div(frame_numbers, window_step)
    later_window = Min(step_numbers, last_window)
    one_before = Sub(later_window, the_one)
    earlier_window = Max(one_before, the_zero)
    window_numbers = Range(the_zero, window_count, the_one)
    first_rows = Mul(window_numbers, window_frames)
    row_shifts = Sub(first_rows, window_starts)
    later_shift = Gather(row_shifts, later_window)
    earlier_shift = Gather(row_shifts, earlier_window)
    later_rows = Add(frame_numbers, later_shift)
    earlier_rows = Add(frame_numbers, earlier_shift)
    later_scores = Gather(all_rows, later_rows)
    earlier_scores = Gather(all_rows, earlier_rows)

    step_start = Mul(later_window, window_step)
    into_step = Sub(frame_numbers, step_start)
    frames_faded = Cast<to = 1>(into_step)
    fade_place = Add(frames_faded, frame_middle)
    fade_share = Div(fade_place, fade_frames)
    fade_weight = Min(fade_share, whole_weight)
    fade_column = Unsqueeze(fade_weight, second_axis)
    score_change = Sub(later_scores, earlier_scores)
    faded_change = Mul(score_change, fade_column)
    scores = Add(earlier_scores, faded_change)
}
""")


class _OneWindow(nn.Module):
    """The members' mean scores `[T,C]` for `audio[N]`, with `valid[T]` false on padding."""

    def __init__(self, members: Sequence[Scorer]) -> None:
        super().__init__()
        self.networks = nn.ModuleList(member.model for member in members)
        self.members = members

    def forward(self, audio: Tensor, valid: Tensor) -> Tensor:
        scores = []
        for member in self.members:
            detection = member.model.detect(audio[None], valid[None], None)
            columns = [member.model.classes.index(name) for name in self.members[0].model.classes]
            scores.append(decode(detection, valid[None], member.decode)[0, :, columns])
        return torch.stack(scores).mean(0)


def export_onnx(detector: Detector, path: str | Path) -> float:
    """Write a detector as an ONNX file, and check it with ONNX Runtime.

    Its input `audio[N]` is mono float32 at the model's sample rate, and its output is the raw `scores[T,C]`.

    Args:
        detector: loaded on the CPU in fp32. The members of an ensemble must share one sample rate and frame grid.
        path: a new file.

    Returns:
        The largest difference from the detector's own scores on a test signal.
    """
    path = Path(path)
    _check_exportable(detector, path)
    try:
        network = _trace(detector.members)
    except RuntimeError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise PmamError(f"{path}: not written, as torch cannot translate this network to ONNX: {cause}") from error
    exported = _with_sliding_windows(network, detector.members[0])
    for key, value in _metadata(detector).items():
        exported.metadata_props.add(key=key, value=json.dumps(value, ensure_ascii=False))
    content = exported.SerializeToString()
    difference = _largest_difference(detector, content)
    if not difference <= TOLERANCE:
        raise PmamError(f"{path}: not written, as ONNX Runtime's scores differ from ours by {difference:.2g}.")
    with replacing(path) as draft:
        draft.write_bytes(content)
    return difference


def _check_exportable(detector: Detector, path: Path) -> None:
    if lacking := [name for name in ("onnx", "onnxscript", "onnxruntime") if not importlib.util.find_spec(name)]:
        raise InputError(f"Exporting needs {', '.join(lacking)}. Install the extra: pip install 'pmam_plugin[onnx]'.")
    if path.suffix != ".onnx":
        raise InputError(f"{path}: the file's name must end in .onnx.")
    if path.exists():
        raise InputError(f"{path}: is there already. Choose another name, or delete it.")
    detector.require_backbones()
    if any(member.device.type != "cpu" or member.precision != "fp32" for member in detector.members):
        raise InputError('Load the detector with Detector.load(path, "cpu", "fp32") to export it.')
    if len({(member.grid, member.overlap, member.model.trunk.pads_last_window) for member in detector.members}) > 1:
        raise InputError("This ensemble's members differ in their sample rates or frames. Export each by itself.")


def _trace(members: Sequence[Scorer]) -> "onnx.ModelProto":
    grid = members[0].grid
    example = (torch.zeros(grid.samples), torch.ones(grid.frames, dtype=torch.bool))
    with torch.no_grad(), speedups(False), _quiet():
        traced = torch.export.export(_OneWindow(members).eval(), example)
        for module in traced.graph_module.modules():  # each autocast block is a graph of its own
            if isinstance(module, torch.fx.GraphModule):
                _drop_aliases(module)
        program = torch.onnx.export(
            traced,
            input_names=["window_audio", "window_valid"],
            output_names=["window_scores"],
            opset_version=OPSET,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    return program.model_proto


def _drop_aliases(module: torch.fx.GraphModule) -> None:
    """A slice that takes everything is traced as an alias, which the exporter cannot translate for a spectrum."""
    for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten.alias.default):
        node.replace_all_uses_with(node.all_input_nodes[0])
        module.graph.erase_node(node)
    module.recompile()


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The exporter warns of much that concerns only its authors."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


def _with_sliding_windows(network: "onnx.ModelProto", scorer: Scorer) -> "onnx.ModelProto":
    import onnx

    grid = scorer.grid
    text = SLIDING_WINDOWS.substitute(
        hop=grid.hop,
        frames=grid.frames,
        samples=grid.samples,
        step=grid.frames - scorer.overlap,
        latest_start="start_limit" if scorer.model.trunk.pads_last_window else "last_start",
        fade=float(scorer.overlap or 0.5),  # with no overlap, the first frame has its whole weight already
        classes=len(scorer.model.classes),
    )
    graph = onnx.parser.parse_graph(text)
    scan = next(node for node in graph.node if node.op_type == "Scan")
    window = onnx.helper.get_node_attr_value(scan, "body")
    del window.node[-1]  # `Network`
    for node in network.graph.node:
        node.ClearField("metadata_props")  # stack traces, with this machine's paths
        window.node.append(node)
    window.initializer.extend(network.graph.initializer)
    return onnx.helper.make_model(
        graph,
        ir_version=network.ir_version,
        opset_imports=network.opset_import,
        functions=network.functions,
        producer_name="pmam_plugin",
        producer_version=__version__,
    )


def _metadata(detector: Detector) -> dict[str, object]:
    grid = detector.members[0].grid
    return {
        "format": EXPORT_FORMAT,
        "classes": detector.classes,
        "sample_rate": grid.sample_rate,
        "frame_length": grid.hop / grid.sample_rate,
        "postprocessing": detector.describe_postprocessing(),
    }


def _largest_difference(detector: Detector, model: bytes) -> float:
    """On rising and falling noise with a sweep in it, which lasts a window and a quarter."""
    import onnxruntime

    grid = detector.members[0].grid
    place = np.linspace(0, 1, grid.samples * 5 // 4 + 1)
    noise = np.random.default_rng(0).normal(0, 0.05, len(place)) * (1.1 + np.sin(20 * place))
    audio = (noise + 0.2 * np.sin(np.pi / 2 * len(place) * place**2)).astype(np.float32)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    (theirs,) = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"]).run(None, {"audio": audio})
    return float(np.abs(theirs - detector.scores(audio, grid.sample_rate).values).max())
