"""Time actkit on the GPU, beside plain CuPy, cupy.fuse, torch, torch.compile and a device copy.

Compiling a case takes far longer than timing it. So several processes each compile one, and then take turns to time
theirs while the others sleep. Each result is printed as it comes. `ci/gpu` runs this.
"""

import argparse
import json
import math
import multiprocessing
import os
import statistics
import sys
import time
import traceback
from typing import NamedTuple

import actkit
from benchmarks import gpu_cases, gpu_host, gpu_race
from benchmarks.gpu_race import OURS, PEERS, REHEARSAL, Time, cupy

REHEARSED = (
    *("sigmoid/float32", "bias_gelu/float32", "image_chw/float16", "transpose/bfloat16", "moments/10/float32"),
    *("isnan/float16", "whole_moments/512x512/float32", "three_steps/64x1024/float32"),
    *("fast_gelu/float32", "resize_batch/float32"),
)
BYTES_FOR_A_WORKER = 5 << 30  # of the GPU's memory
LARGE_BYTES = 1 << 28  # traffic from which on neither the cache nor the launch counts for much


class Result(NamedTuple):
    name: str
    kind: str
    traffic: int  # in bytes
    times: dict  # by contestant

    @property
    def ours(self):
        return next(self.times[name] for name in OURS if name in self.times)

    def share_of(self, bandwidth):
        return self.traffic / self.ours.device / bandwidth

    def lead(self, peer):
        """The peer's time over actkit's, on the same library's arrays if it ran on those."""
        ours = self.times.get("tensors", self.ours) if peer.startswith("torch") else self.ours
        return max(self.times[peer]) / max(ours)


def recorded(path):
    """The latest result of each case in a file that `--record` has written, by name."""
    found = {}
    with open(path, "a+") as file:
        file.seek(0)
        for fields in map(json.loads, file):
            if "times" in fields:
                fields["times"] = {name: Time(*pair) for name, pair in fields["times"].items()}
                found[fields["name"]] = Result(**fields)
    return found


def work(names, barrier, turn, results, deadline):
    """Races the cases of these names, one in each round. None stands for a round that this worker sits out."""
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # the other cores have workers of their own
    actkit.set_num_threads(1)
    for name in names:
        calls = {}
        try:
            if name and time.time() < deadline:
                calls, traffic = gpu_race.contestants(gpu_cases.BY_NAME[name])
        except Exception:
            results.put(f"FAILED {name}\n{traceback.format_exc()}")
        barrier.wait()
        with turn:
            if calls:
                results.put(Result(name, gpu_cases.BY_NAME[name].kind, traffic, gpu_race.median_times(calls)))
                calls.clear()
                gpu_race.free_memory()
        barrier.wait()


def race_all(names, deadline):
    """Yields each case's `Result`, or the text of its failure."""
    fitting = 1 if REHEARSAL else cupy.cuda.Device().mem_info[0] // BYTES_FOR_A_WORKER
    count, context = max(1, min(os.cpu_count(), fitting, len(names))), multiprocessing.get_context("spawn")
    names, results = names + [None] * (-len(names) % count), context.SimpleQueue()
    shared = context.Barrier(count), context.Lock(), results, deadline
    workers = [context.Process(target=work, args=(names[at::count], *shared), daemon=True) for at in range(count)]
    for worker in workers:
        worker.start()
    while (codes := {worker.exitcode for worker in workers}) != {0} or not results.empty():
        if not results.empty():
            yield results.get()
        elif codes - {0, None}:  # the others would wait for it for ever
            yield "FAILED: a worker died"
            return
        else:
            time.sleep(0.2)


def print_row(name, *cells):
    print(f"{name:<40}" + "".join(f"{cell:>14}" for cell in cells), flush=True)


def print_target(text, least, measured):
    if not measured:
        print(f"  not measured  {text}")
        return
    worst, missed = min(measured, key=measured.get), sum(value < least for value in measured.values())
    mean, verdict = statistics.geometric_mean(measured.values()), "MISSED" if missed else "met"
    print(f"  {verdict:<12}  {text}, at least {least:.2g}: {len(measured) - missed} of {len(measured)}")
    print(f"{'':16}mean {mean:.2f}, worst {measured[worst]:.2f} ({worst})")


def print_targets(results, bandwidth, host_ratios):
    def leads(peer, kind=None):
        return {each.name: each.lead(peer) for each in results if peer in each.times and kind in (None, each.kind)}

    large = [each for each in results if each.traffic >= LARGE_BYTES and each.kind not in ("training", "fuse")]
    print("\nTargets, for an H100:" + " (a rehearsal's figures mean nothing)" * REHEARSAL)
    print_target("share of a copy's bandwidth", 0.9, {each.name: each.share_of(bandwidth) for each in large})
    for peer in ("torch", "torch.compile"):
        print_target(f"speed over {peer}'s", 1, leads(peer))
    print_target("chains' speed over plain CuPy's", 2, leads("cupy", "chain"))
    print_target("fuse's speed over the plain function's", 0.9, leads("cupy", "fuse"))
    for name, most in gpu_host.TARGETS.items():
        measured = {name: 1 / host_ratios[name]} if name in host_ratios else {}
        print_target(f"a CuPy ufunc's host time over actkit's, {name}", 1 / most, measured)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="select cases, as in `softmax 768`")
    parser.add_argument("--rehearse", action="store_true", help="a few small cases on host memory")
    parser.add_argument("--seconds", type=float, default=math.inf, help="start no case after this long")
    parser.add_argument(
        "--record", default=os.devnull, help="append each case's times there, and skip those that it has"
    )
    options = parser.parse_args()
    deadline, results, failed = time.time() + options.seconds, recorded(options.record), False
    if options.words:
        names = [case.name for case in gpu_cases.select(options.words)]
    else:
        names = [name for name in (REHEARSED if REHEARSAL else gpu_cases.BY_NAME) if name not in results]

    device = "host memory" if REHEARSAL else cupy.cuda.runtime.getDeviceProperties(0)["name"].decode()
    torch = f"torch {torch.__version__}" if (torch := gpu_race.load_torch()) else "no torch with CUDA"
    print(f"\n{device}, CuPy {cupy.__version__}, {torch}; large arrays have {gpu_race.ELEMENTS:,} elements")
    # On host memory the kernels would run within the host's time.
    host_ratios = {} if REHEARSAL else gpu_host.ratios(with_torch=bool(gpu_race.load_torch()), rounds=20)
    bandwidth = gpu_race.copy_bandwidth()
    gpu_race.free_memory()
    print(f"A copy moves {bandwidth / 1e9:.0f} GB/s. Under each peer is its time over actkit's.\n")
    print_row("", "device, µs", "host, µs", "of a copy", *PEERS)
    with open(options.record, "a", buffering=1) as record:
        print(json.dumps({"device": device, "bandwidth": bandwidth, "host_ratios": host_ratios}), file=record)
        for result in race_all(names, deadline):
            if isinstance(result, str):
                failed = True
                print(result, flush=True)
                continue
            results[result.name] = result
            print(json.dumps(result._asdict()), file=record)
            leads = (f"{result.lead(peer):.2f}" if peer in result.times else "" for peer in PEERS)
            print_row(
                result.name, *(f"{x * 1e6:.1f}" for x in result.ours), f"{result.share_of(bandwidth):.0%}", *leads
            )
    if left := set(names) - set(results):
        print(f"{len(left)} of {len(names)} cases were not timed. `ci/gpu --resume` goes on with them.")
    print_targets(results.values(), bandwidth, host_ratios)
    sys.exit(failed)


if __name__ == "__main__":
    main()
