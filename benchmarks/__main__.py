"""actkit beside its peers.

python -m benchmarks [SUITE ...] [filters]    measure; with no suite, all of them
python -m benchmarks compare OLD NEW          compare two JSON files
python -m benchmarks show FILE                print every figure and target in a JSON file
python -m benchmarks report FILE              write performance.md and its pictures beside a JSON file
"""

import argparse
import sys
from pathlib import Path

from tqdm import tqdm

from benchmarks import names, reports, suites
from benchmarks.reports import page, results, tables
from benchmarks.worker import run_in_process

DTYPES = ("float16", "bfloat16", "float32", "float64")


def positive(text):
    """A count, with an optional K or M for 2^10 or 2^20."""
    scale = {"K": suites.K, "M": suites.M}.get(text[-1:].upper())
    value = int(text[:-1]) * scale if scale else int(text)
    if value < 1:
        raise ValueError(text)
    return value


def one_of(choices):
    def choose(text):
        if text not in choices:
            raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(choices)}")
        return text

    return choose


def thread_count(text):
    return names.CORES if text == "all" else positive(text)


def measuring_parser():
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description=__doc__,
        epilog="suites:\n" + "\n".join(f"  {name:10} {suite.about}" for name, suite in suites.SUITES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )

    def add_list(flag, convert, about):
        def comma_separated(text):
            return [convert(item) for item in text.split(",")]

        parser.add_argument(flag, type=comma_separated, default=[], metavar="A,B", help=about)

    parser.add_argument("suites", nargs="*", type=one_of(suites.SUITES), metavar="SUITE")
    add_list("--only", str, "functions or workloads, such as gelu or 'image/*/chw'")
    add_list("--dtypes", one_of(DTYPES), "the functions' types")
    add_list("--sizes", positive, "the functions' sizes in elements, such as 16,64K,16M")
    add_list("--threads", thread_count, "thread counts, such as 1,all")
    add_list("--peers", one_of(names.PEERS), f"any of {', '.join(names.PEERS)}; actkit always runs")
    parser.add_argument("--rounds", type=positive, default=11, help="turns for each contestant (default: 11)")
    parser.add_argument(
        "--quick", action="store_true", help="a selection that takes about a minute, without torch.compile"
    )
    parser.add_argument("--list", action="store_true", help="name the cases and run nothing")
    output = parser.add_mutually_exclusive_group()
    output.add_argument("--json", type=Path, metavar="FILE", help="write the results here")
    output.add_argument("--update", type=Path, metavar="FILE", help="replace these cases' rows in an existing file")
    return parser


def measure(arguments):
    parser = measuring_parser()
    options = parser.parse_args(arguments)
    cases = suites.select(options.suites, options.only, options.dtypes, options.sizes, options.threads)
    cases = [case for case in cases if suites.is_quick(case) or not options.quick]
    for pattern in options.only or ["*"]:
        if not any(suites.matches(case.name, [pattern]) for case in cases):
            parser.error(f"no case matches {pattern!r}; --list names them")
    if options.list:
        print("\n".join(f"{case.suite}: {tables.describe_case(case._asdict())}" for case in cases))
        return 0

    fresh = results.new(names.absent())
    stored = results.load(options.update) if options.update else dict(fresh)
    if stored["machine"] != fresh["machine"]:
        parser.error(f"{options.update} is from another machine; use --json for a new file")
    if path := options.update or options.json:
        results.save(stored, path)
    for row in tqdm(run(cases, options, fresh["absent"]), total=len(cases), unit="case", leave=False, disable=None):
        fresh["rows"] = [*fresh["rows"], row]
        if path:  # after every row, so that an interrupted run keeps what it has
            results.update(stored, [row])
            results.save(stored, path)
    fresh["rows"].sort(key=lambda row: cases.index(results.key(row)))
    print(reports.summary(fresh))
    return int(any("actkit" in row.get("skipped", ()) for row in fresh["rows"]))


def run(cases, options, absent):
    def entrants(case, wanted, quick=False):
        return [name for name in suites.contestants(case, wanted, quick) if name not in absent]

    for threads in sorted({case.threads for case in cases}):
        jobs = [(case, entrants(case, options.peers, options.quick)) for case in cases if case.threads == threads]
        for row, (case, entered) in zip(run_in_process(jobs, threads, options.rounds), jobs):
            left_out = [name for name in entrants(case, ()) if name in names.PEERS and name not in entered]
            yield row | ({"filtered": left_out} if left_out else {})


def compare(old, new):
    print(tables.comparison(results.load(old), results.load(new)))


def show(path):
    print(reports.summary(results.load(path)))


def report(path):
    from benchmarks.reports import plots

    stored, avx2_path = results.load(path), path.with_stem(f"{path.stem}-avx2")
    on_avx2 = results.load(avx2_path) if avx2_path.exists() else None
    text = page.text(stored, plots.draw(stored, path.parent, on_avx2), on_avx2)
    (written := path.with_name("performance.md")).write_text(text, encoding="utf-8")
    print(f"Wrote {written}")


def main(arguments):
    commands = {"compare": (compare, 2), "show": (show, 1), "report": (report, 1)}  # and how many files each takes
    try:
        if not arguments or arguments[0] not in commands:
            return measure(arguments)
        command, count = commands[arguments[0]]
        parser = argparse.ArgumentParser(f"python -m benchmarks {arguments[0]}")
        parser.add_argument("files", nargs=count, type=Path, metavar="FILE")
        return command(*parser.parse_args(arguments[1:]).files)
    except FileNotFoundError as error:
        raise SystemExit(f"{error.filename}: no such file or folder") from None


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
