"""The benchmark's contestants are right, a wrong one is caught, and a ratio means what it says. No speed is tested."""

import itertools
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from benchmarks import footprint, fused, gpu_cases, layers, names, peers, suites, timing
from benchmarks.functions import FunctionProblem
from benchmarks.overheads.arguments import ARGUMENTS, TENSORS
from benchmarks.overheads.changing import CHANGING
from benchmarks.overheads.containers import CONTAINERS
from benchmarks.peers import avx2, compilers
from benchmarks.reports import page, results, tables, targets
from benchmarks.workloads import REDUCTIONS, WORKLOADS
from reference.catalog import BY_NAME

ROOT = Path(__file__).parent.parent
SMALL_SHAPES = {"image": (2, 8, 8, 3), "yolo/scores": (2, 2, 3, 85), "yolo/boxes": (1, 20, 85), "small/sigmoid": (100,)}
SMALL_SHAPES["tabular"] = (24, 16)  # not square, so that a transposed result shows


def small(name):
    variant = WORKLOADS[name]
    shape = next((shape for start, shape in SMALL_SHAPES.items() if name.startswith(start)), None)
    return variant._replace(shape=shape or (2, 16, 16)[-len(variant.shape) :]).build()


ONE_OF_EACH_KIND = list({(v.workload, v.options, len(v.shape)): name for name, v in WORKLOADS.items()}.values())


def race_row(case, seconds=1e-5, **ratios):
    def result(ratio):
        return {"seconds": seconds * ratio, "ratio": ratio, "low": ratio * 0.9, "high": ratio * 1.1, "error": 0.5}

    figures = {name: result(ratio) for name, ratio in {"actkit": 1.0, **ratios}.items()}
    return case._asdict() | {"bytes": 8 * case.size, "results": figures, "skipped": {}}


def core_results(seconds=1e-5):
    """Twice torch's speed on every core function, but behind JAX on tanh."""
    made = results.new({"numba": "numba is not installed"})
    for case in suites.select(["functions"], suites.CORE, ["float32"]):
        results.update(made, [race_row(case, seconds, torch=2.0, jax=0.5 if case.name == "tanh" else 3.0, copy=0.8)])
    return made


def core_verdicts(made):
    return [verdict for verdict in targets.verdicts(made) if verdict.target.subject.startswith("Six core")]


@pytest.mark.parametrize("name", BY_NAME)
def test_each_formula_computes_its_function(name):
    problem = FunctionProblem(name, "float32", 500)
    for build in [*problem.builders("plain"), *problem.builders("numpy")]:
        assert timing.check(problem, "numpy", build())[0] >= 0


@pytest.mark.parametrize("name", ONE_OF_EACH_KIND)
def test_each_workload_is_right_in_actkit_and_numpy(name):
    problem = small(name)
    for contestant in ("actkit", "plain", "numpy"):
        for build in problem.builders(contestant):
            assert timing.check(problem, contestant, build())[0] < 16


def plain_results(problem):
    return [np.array(part) for part in problem.plain(*problem.arrays)]


@pytest.mark.parametrize("name", ["columns/1000000x50/F", "quantise/512x4096", "minmax/300x512x512/int16/whole"])
def test_each_member_of_a_tuple_is_checked(name):
    problem = small(name)
    right = plain_results(problem)
    assert problem.error(tuple(right)) < 16
    for index, part in enumerate(right):
        for spoiled in (part + 1, part[None]):
            with pytest.raises(timing.WrongResult):
                problem.error((*right[:index], spoiled, *right[index + 1 :]))
    with pytest.raises(timing.WrongResult):
        problem.error(tuple(right[:-1]))


def test_quantise_may_round_a_tie_either_way_but_not_truncate():
    problem = REDUCTIONS["quantise/512x4096"]._replace(shape=(1, 3)).build()
    problem.arrays[0][:] = [127, 2.5, 3.75]
    scale = np.ones((1, 1), np.float32)
    for tie in (2, 3):
        assert problem.error((np.int8([[127, tie, 4]]), scale)) == 0.5
    with pytest.raises(timing.WrongResult):
        problem.error((np.int8([[127, 2, 3]]), scale))


@pytest.mark.slow
@pytest.mark.parametrize("axis", ["axis0", "axis1", "whole"])
@pytest.mark.parametrize("shape", [(8, 5000), (1000, 10)], ids=["long rows", "short rows"])
@pytest.mark.parametrize("function", ["minmax", "argmax"])
@pytest.mark.parametrize("peer", ["numpy", "numba"])
def test_tuned_extremes_treat_ties_and_nan_as_numpy_does(peer, function, shape, axis):
    pytest.importorskip(peer)
    problem = REDUCTIONS[f"{function}/8x50257/float32/{axis}"]._replace(shape=shape).build()
    (x,), rng = problem.arrays, np.random.default_rng(0)
    for specials in ([-0.0, 0.0], [-np.inf, np.inf], [np.nan, -np.nan]):
        x[:] = rng.integers(-3, 0, shape)
        x.flat[rng.integers(x.size, size=20)] = specials * 10
        for build in problem.builders(peer):
            form = build()
            for result, expected in zip(form.read(form.call()), plain_results(problem), strict=True):
                np.testing.assert_array_equal(result, expected, strict=True)


@pytest.mark.parametrize("name", ["columns/1000000x50/C", "columns/1000000x50/F"])
def test_bottleneck_is_right(name):
    pytest.importorskip("bottleneck")
    problem = small(name)
    (build,) = problem.builders("bottleneck")
    assert timing.check(problem, "bottleneck", build())[0] < 16


def require(peer):
    """Unlike `importorskip` it imports nothing, which would start OpenVINO's telemetry."""
    if reason := names.absent().get(peer):
        pytest.skip(reason)


@pytest.fixture
def jax_settings():
    """The benchmark turns JAX's 64-bit types on for good."""
    yield
    if peers.load_jax.cache_info().currsize:
        peers.load_jax().config.update("jax_enable_x64", False)
        peers.load_jax.cache_clear()


def reasons_against(peer, problem):
    """Why each of the peer's forms is unsupported, or None for one that is right. A wrong one raises."""
    reasons = []
    for build in problem.builders(peer):
        problem.reset()
        try:
            timing.check(problem, peer, build())
            reasons.append(None)
        except timing.Unsupported as lack:
            reasons.append(str(lack))
    return reasons


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("name", [*suites.TUNED, "relu6", "prelu", "swiglu"])
@pytest.mark.parametrize("peer", ["openvino", "litert"])
def test_a_model_runtime_computes_the_function(peer, name, dtype):
    require(peer)
    assert None in reasons_against(peer, FunctionProblem(name, dtype, 500))


BEYOND_XNNPACK = ("image/*/bgr", "image/*/float16", "ct_window", "tabular", "*/bfloat16", "*/int16", "argmax")


@pytest.mark.parametrize("name", ONE_OF_EACH_KIND)
@pytest.mark.parametrize("peer", ["openvino", "litert"])
def test_a_model_runtime_computes_the_workload(peer, name):
    require(peer)
    problem = small(name)
    is_beyond = problem.dtype == np.float64 or (peer == "litert" and suites.matches(name, BEYOND_XNNPACK))
    assert all(bool(reason) == is_beyond for reason in reasons_against(peer, problem))


@pytest.mark.parametrize(
    ("name", "dtype", "reason"),
    [
        ("erf", "float32", "XNNPACK has no erf"),
        ("exp", "bfloat16", "XNNPACK lacks an operator in this type"),
        ("exp", "float64", "it has no buffers of float64"),
    ],
)
def test_litert_does_not_enter_without_xnnpack(name, dtype, reason):
    require("litert")
    assert reasons_against("litert", FunctionProblem(name, dtype, 100)) == [reason]


def test_openvino_is_loaded_without_its_telemetry():
    require("openvino")
    compilers.load_openvino()
    assert sys.modules["openvino.tools.ovc.telemetry_utils"].tm.__name__.endswith("telemetry_stub")


@pytest.mark.slow
@pytest.mark.parametrize("name", [*suites.CORE, "log_mel/80x3001", "yolo/boxes/1x8400x85", "columns/1000000x50/F"])
def test_torch_compile_makes_one_right_graph(name, monkeypatch):
    """Inductor takes seconds for each, so it runs only in one exhaustive test below."""
    torch = pytest.importorskip("torch")
    compile_ = partial(torch.compile, backend="aot_eager")
    monkeypatch.setattr(torch, "compile", lambda function, options, **keywords: compile_(function, **keywords))
    problem = small(name) if name in WORKLOADS else FunctionProblem(name, "float32", 500)
    assert reasons_against("torch.compile", problem) == [None]


def test_the_peers_are_held_to_avx2_only_with_actkit():
    assert avx2.switches({}) == avx2.switches({"ACTKIT_CPU": "x86-64-v4"}) == {}
    switches = avx2.switches({"ACTKIT_CPU": "x86-64-v3", "XLA_FLAGS": "--other"})
    assert switches["XLA_FLAGS"] == "--other --xla_cpu_max_isa=AVX2"
    script = "import numpy; print(numpy.lib.introspect.opt_func_info('^exp$', 'float32')['exp']['ff']['current'])"
    environment = os.environ | {"NPY_DISABLE_CPU_FEATURES": switches["NPY_DISABLE_CPU_FEATURES"]}
    target = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert not target.startswith(("AVX512", "X86_V4"))


@pytest.mark.slow
@pytest.mark.parametrize("peer", ["torch", "jax", "onnxruntime", "numexpr", "numba", "opencv"])
def test_each_other_peer_computes_a_function_and_a_workload(peer, jax_settings):
    require(peer)
    assert (None in reasons_against(peer, FunctionProblem("hardswish", "float32", 500))) == (peer != "opencv")
    assert reasons_against(peer, small("image/224x224x3/chw")) == [None]


@pytest.mark.exhaustive  # Inductor takes half a minute
def test_inductor_is_checked_and_timed(tmp_path):
    require("torch.compile")
    path = tmp_path / "results.json"
    run("functions", "--only", "hardswish", "--dtypes", "float32", "--peers", "torch.compile", "--json", path)
    assert "torch.compile" in results.load(path)["rows"][0]["results"]


def run(*arguments):
    pytest.importorskip("tqdm")
    command = [sys.executable, "-m", "benchmarks", *arguments, "--rounds", "1"]
    finished = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout


@pytest.mark.slow
def test_a_partial_run_updates_its_rows_in_a_file(tmp_path):
    path = tmp_path / "results.json"
    results.save(core_results(), path)
    printed = run("functions", "--only", "exp", "--dtypes", "float32", "--peers", "numpy", "--update", path)
    rows = {row["name"]: row for row in results.load(path)["rows"]}
    assert rows.keys() == set(suites.CORE)
    assert rows["exp"]["results"].keys() == {"actkit", "fast", "numpy", "copy"}
    assert "plain" in rows["exp"]["filtered"]
    assert rows["relu"]["results"]["torch"]["ratio"] == 2
    assert "| exp" in printed
    assert "| relu" not in printed


@pytest.mark.parametrize(
    "spoil",
    [lambda y: y * 1.001, lambda y: y[:-1], lambda y: np.where(np.arange(y.size) == 7, np.nan, y)],
    ids=["inaccurate", "short", "nan"],
)
def test_a_wrong_result_is_reported_and_not_timed(spoil):
    problem, calls = FunctionProblem("exp", "float32", 100), []
    problem.enter_plain = lambda: timing.Form(lambda: calls.append(1) or spoil(np.exp(*problem.operands)))
    figures, reasons = timing.measure(problem, ["actkit", "plain", "numpy"], rounds=1)
    assert figures.keys() == {"actkit", "numpy"}
    assert reasons["plain"].startswith("WrongResult")
    assert len(calls) == 1


def test_a_contestant_that_writes_nothing_does_not_pass_on_anothers_result():
    problem = FunctionProblem("relu", "float32", 100)
    problem.enter_plain = lambda: timing.Form(lambda: problem.out)
    assert timing.measure(problem, ["actkit", "plain"], rounds=1)[1]["plain"].startswith("WrongResult")


def test_a_large_result_is_checked_at_its_end():
    problem = FunctionProblem("relu", "float32", 1 << 20)
    result = np.maximum(*problem.operands, 0)
    assert problem.error(result) == 0
    result[-1] += 1
    with pytest.raises(timing.WrongResult):
        problem.error(result)


def short(name):
    """The case, with each loop cut to a few calls, as a new kind of shape may need compiling."""
    try:
        problem = suites.FIXED[name]()
    except timing.Unsupported as lack:
        pytest.skip(str(lack))
    for _, inputs in filter(None, getattr(problem, "loops", {}).values()):
        del inputs[4:]
    return problem


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bias_gelu", "softmax", "layer_norm"])
@pytest.mark.parametrize("kind", [layers.TorchForward, layers.TorchTraining, layers.JaxForward, layers.JaxGradient])
def test_every_result_and_gradient_of_a_layer_is_checked(kind, name, jax_settings):
    require(kind.library)
    problem = layers.one_layer(kind, layers.LAYERS[name], (3, 20))
    form = problem.enter_actkit()
    with form.context():
        *others, last = form.read(form.call())
    assert problem.error([*others, last]) < 64
    assert reasons_against(kind.library, problem) == [None]
    with pytest.raises(timing.WrongResult):
        problem.error([*others, last + 0.01])


@pytest.mark.slow
@pytest.mark.parametrize("name", [*layers.LAYERS, "network"])
def test_each_layer_is_torchs_in_both_passes(name):
    require("torch")
    layer = layers.LAYERS.get(name)
    problem = layers.one_layer(layers.TorchTraining, layer, (3, 20)) if layer else layers.network(4, 8, 16)
    assert timing.check(problem, "actkit", problem.enter_actkit())[0] < 64


@pytest.mark.parametrize(
    "case", suites.select(["changing", "arguments", "captured", "containers"]), ids=lambda case: case.name
)
def test_each_overhead_case_is_right(case):
    problem = short(case.name)
    figures, reasons = timing.measure(problem, suites.contestants(case, ()), rounds=1)
    assert reasons == {}
    assert figures.keys() >= {"actkit", "torch" if case.name in TENSORS else "plain"}


@pytest.mark.parametrize("name", CHANGING)
def test_changing_calls_never_repeat_and_their_yardstick_does_the_same_work(name):
    def signatures(inputs):
        return [tuple(getattr(argument, "shape", argument) for argument in arguments) for arguments in inputs]

    def elements(inputs):
        return sum(x.size for x, *_ in inputs)

    problem = CHANGING[name]()
    _, repeated = problem.loops["repeated"]
    assert len(set(signatures(problem.inputs))) == problem.calls == len(repeated) > 2000
    assert len(list(itertools.groupby(signatures(repeated)))) < 0.02 * problem.calls
    assert elements(repeated) == pytest.approx(elements(problem.inputs), rel=0.01)


@pytest.mark.parametrize("name", CHANGING | ARGUMENTS | TENSORS)
def test_one_wrong_or_missing_result_in_a_loop_is_caught(name):
    problem = short(name)
    loop, inputs = problem.loops["actkit"]
    *others, last = loop(inputs)
    for spoiled in ([*others, np.ones(1) if name == "empty" else last + 0.01], others):
        with pytest.raises(timing.WrongResult):
            problem.error(spoiled)


@pytest.mark.parametrize("name", CONTAINERS)
def test_a_container_must_come_back_as_one_with_the_right_values(name):
    problem = short(name)
    right = np.tanh(problem.x)
    for spoiled in (problem.x, np.asarray(right), right[::-1]):
        with pytest.raises(timing.WrongResult):
            problem.error(spoiled)


@pytest.mark.parametrize("case", suites.select(["columnar", "spectra"]), ids=lambda case: case.name)
def test_each_table_and_spectrum_is_right(case):
    problem = short(case.name)
    figures, reasons = timing.measure(problem, suites.contestants(case, ()), rounds=1)
    assert reasons == {} and len(figures) == 2


@pytest.mark.parametrize("name", ["shifted/later", "cbrt/float32", "to_float8/e5m2", "row/array"])
def test_a_case_of_single_calls_is_right(name):
    figures, reasons = timing.measure(short(name), ["actkit", "plain"], rounds=1)
    assert reasons == {} and len(figures) == 2


def test_a_container_must_keep_its_labels_and_mask():
    masked = short("masked_array/new")
    with pytest.raises(timing.WrongResult):
        masked.error(np.ma.array(np.tanh(masked.values)))
    series = short("series/new")
    with pytest.raises(timing.WrongResult, match="labels"):
        series.error(np.tanh(series.x).rename("other"))


def test_an_in_place_call_is_judged_by_its_input(monkeypatch):
    monkeypatch.setattr("actkit.tanh", lambda x, inplace: np.tanh(x))
    assert timing.measure(short("masked_array/inplace"), ["actkit"], rounds=1)[1]["actkit"].startswith("WrongResult")


def test_a_loop_is_reported_for_one_call(monkeypatch):
    monkeypatch.setattr(timing, "take_turn", lambda call, reset: 2.0 * len(problem.inputs))
    problem = ARGUMENTS["empty"]()
    assert timing.measure(problem, ["actkit"], rounds=1)[0]["actkit"]["seconds"] == 2


def test_numpys_conversion_is_taken_off_the_cost_of_a_list():
    number, listed = suites.select(["arguments"], ["float", "list"])
    assert targets.cost_beyond_conversion(race_row(number, small=0.25)) == 4
    assert targets.cost_beyond_conversion(race_row(listed, small=0.125, **{"np.asarray": 0.75})) == 2


@pytest.mark.slow
@pytest.mark.parametrize("case", suites.select(["compiles"]), ids=lambda case: case.name)
def test_compiled_loops_are_counted(case):
    assert footprint.compiles(case) == {"value": 2, "unit": "loops"}


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["exact/375x500/bicubic", "aliased/375x500/224/bilinear", "new_sizes/cropped", "batch/letterboxed"]
)
def test_each_resizer_is_right_and_a_shifted_image_is_not(name):
    require("opencv")
    try:
        problem = suites.FIXED[name](**{"count": 2} if name.count("/") == 1 else {})
    except timing.Unsupported as lack:
        pytest.skip(str(lack))
    for peer in {"actkit", *suites.SUITES["images"].contestants} - names.absent().keys():
        reasons_against(peer, problem)  # which raises for a wrong result
    with pytest.raises(timing.WrongResult):
        problem.error(np.roll(problem.enter_actkit().call(), 3, axis=-2))


def test_ratios_are_taken_within_rounds():
    figures = timing.summarise([2, 20, 200, 4000, 20000], [1, 10, 100, 1000, 10000], error=0.5)
    assert figures == {"seconds": 200, "ratio": 2, "low": 2, "high": 2, "error": 0.5, "rounds": 5}


def test_a_slow_first_round_does_not_decide_the_ratio_of_a_dropped_peer():
    assert timing.summarise([900, 30], [600, 10, 10, 10, 10], error=0.5)["ratio"] == 3


@pytest.mark.skipif(not os.path.exists("/proc/self/clear_refs"), reason="peak memory is read from Linux's /proc")
def test_peak_memory_counts_a_temporary_but_not_the_result():
    x = np.ones(10_000_000, np.float32)
    assert footprint.peak_beyond_result(partial(np.exp, x)) < 10e6
    assert 30e6 < footprint.peak_beyond_result(partial(lambda x: np.exp(np.exp(x)), x)) < 50e6


def test_comparison_gives_the_gain_and_names_what_differs():
    before, after = core_results(3e-5), core_results(1e-5)
    before["versions"]["numpy"] = "1.0"
    text = tables.comparison(before, after)
    assert "Geometric mean of the gain: 3.00." in text
    assert f"numpy differs: 1.0 before, {np.__version__} after." in text


def test_targets_are_judged_against_the_fastest_peer():
    mean, worst = core_verdicts(core_results())
    assert (mean.value, mean.status) == (pytest.approx(16 ** (1 / 6)), "met")
    assert (worst.value, worst.worst, worst.status) == (0.5, "tanh", "missed")


def test_a_target_is_not_met_with_a_case_or_a_peer_left_out():
    fewer_cases, fewer_peers = core_results(), core_results()
    fewer_cases["rows"].pop()
    fewer_peers["rows"][0]["filtered"] = ["numexpr"]
    assert all("partial" in core_verdicts(made)[0].status for made in (fewer_cases, fewer_peers))


def line_of_the_twelve(table):
    return next(line for line in table.splitlines() if "twelve" in line)


def test_the_page_shows_losses_and_no_mean_of_a_partial_run():
    made = core_results()
    text = page.text(made)
    losses = text.partition("## Losses")[2].partition("\n## ")[0]
    assert "1 of 6" in losses
    assert "tanh: 0.50 of jax" in losses
    assert "numba (numba is not installed)" in text
    assert "not run" in line_of_the_twelve(page.results_table(made))
    rest = suites.select(["functions"], suites.TUNED[len(suites.CORE) :], ["float32"])
    results.update(made, [race_row(case, torch=2.0) for case in rest])
    cells = line_of_the_twelve(page.results_table(made, made)).split("|")
    assert [cell.strip() for cell in cells[3:5]] == ["1.78; 0.50"] * 2


@pytest.mark.slow
def test_the_stored_results_give_the_page(tmp_path):
    pytest.importorskip("matplotlib")
    for path in (ROOT / "docs").glob("performance*.json"):
        (tmp_path / path.name).write_bytes(path.read_bytes())
    subprocess.run([sys.executable, "-m", "benchmarks", "report", tmp_path / "performance.json"], cwd=ROOT, check=True)
    assert (tmp_path / "performance.md").read_text("utf-8") == (ROOT / "docs" / "performance.md").read_text("utf-8")


def test_the_fast_level_is_no_peer_but_has_a_lead_of_its_own():
    row = race_row(suites.select(["functions"], ["tanh"], ["float32"])[0], torch=1.5, fast=0.5)
    assert (results.lead(row), results.fast_lead(row)) == (1.5, 3)


def test_only_peers_that_are_as_accurate_count_against_the_default():
    row = race_row(suites.select(["functions"], ["tanh"], ["float32"])[0], torch=1.5, jax=0.5, numpy=4.0)
    for name, error in {"actkit": 2, "torch": 2, "jax": 40, "numpy": 1}.items():
        row["results"][name]["error"] = error
    assert targets.against_as_accurate(row) == 1.5


@pytest.mark.parametrize("name", ["new_shapes/centred/20000", "clip_boxes", "one_chain/softmax/400000"])
def test_a_fused_loop_is_checked(name):
    problem = suites.FIXED[name]()
    assert timing.check(problem, "actkit", problem.enter_actkit())[0] < 16
    with pytest.raises(timing.WrongResult):
        timing.check(problem, "actkit", problem.form(lambda x, *_: x + 1))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # or nothing is fused
@pytest.mark.parametrize("name", fused.RECORDING)
def test_each_recorded_chain_is_checked(name):
    problem = fused.RECORDING[name]()
    assert timing.check(problem, "actkit", problem.enter_actkit())[0] == 0
    with pytest.raises(timing.WrongResult):
        problem.error(problem.arrays[0] + 1)


def test_an_existing_function_is_checked_on_the_argument_that_it_writes():
    pytest.importorskip("sklearn")
    problem = fused.WRAPPED["sklearn/inplace_relu"]()
    assert timing.check(problem, "actkit", problem.enter_actkit())[0] == 0
    with pytest.raises(timing.WrongResult):
        timing.check(problem, "actkit", problem.form(lambda x: None))


@pytest.mark.parametrize("name", ["pixels", "ct_window", "splade"])
def test_a_gpu_case_that_is_made_from_text_is_traced_once(name, counts):
    case = gpu_cases.BY_NAME[f"{name}/float32"]
    arrays = case.arrays(64)
    case.call(*arrays)
    counts.clear()
    case.call(*arrays)
    assert not counts["traces"]
