"""The page, the tables and the PDF of `accel-train report`."""

import csv
import json
import math
import re
import shutil
import subprocess
from dataclasses import dataclass

import pytest
import torch
import yaml
from launching import fit, results, train
from tasks import Regression

from accel_train import UserError
from accel_train.commands.report import report
from accel_train.reporting.charts import Marks, thinned
from accel_train.reporting.run_summary import read_run


@dataclass
class Scripted(Regression):
    """Its validation error is the next of `errors` after each step."""

    errors: tuple[float, ...] = ()
    label: str = ""

    def build_model(self):
        model = super().build_model()
        model.register_buffer("at", torch.tensor(0))
        return model

    def before_step(self, model, progress):
        model.at.fill_(progress.step)

    def metrics(self, model, batch):
        return {"error": torch.full((len(batch["x"]),), self.errors[model.at])}


def words(page):
    return " ".join(re.sub("<[^>]*>", " ", page.read_text().split("</style>")[-1].replace("<wbr>", "")).split())


@pytest.fixture(scope="module")
def ablation(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ablation")
    for lr in (0.01, 0.1):
        for seed in range(2):
            flags = f"--steps 6 --log.every 2 --eval.every 3 --optim.lr {lr} --seed {seed} --checkpoint.keep {seed + 1}"
            train("Regression", folder / str(lr) / f"seed{seed}", flags)
    train("Regression", folder / "short", "--steps 6 --optim.lr 0.1 --seed 9", stop_at=1)
    shutil.copytree(folder / "0.1" / "seed0", folder / "copy")
    return folder


def test_table_has_mean_and_deviation_by_variant_and_names_what_is_left_out(ablation, tmp_path, capsys):
    report((ablation,), tmp_path / "table.csv")
    rows = list(csv.DictReader((tmp_path / "table.csv").open()))
    assert [(row["variant"], row["seeds"]) for row in rows] == [("optim.lr=0.01", "2"), ("optim.lr=0.1", "2")]
    for row, lr in zip(rows, ("0.01", "0.1"), strict=True):
        values = torch.tensor([results(run)["val/mse"] for run in (ablation / lr).iterdir()], dtype=torch.float64)
        assert float(row["val/mse mean"]) == pytest.approx(values.mean().item())
        assert float(row["val/mse std"]) == pytest.approx(values.std().item())
    printed = capsys.readouterr().out
    assert "short is left out, since it is not finished" in printed
    assert "copy is left out, since it has the settings and the seed of 0.1/seed0" in printed
    with pytest.raises(UserError, match="exists"):
        report((ablation,), tmp_path / "table.csv")


def test_page_marks_the_better_variant_and_has_a_legend_at_each_chart(ablation, tmp_path, with_charts):
    report((ablation,), tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    best = min(sum(results(run)["val/mse"] for run in (ablation / lr).iterdir()) / 2 for lr in ("0.01", "0.1"))
    marked = re.search(r'<th>mse</th>.*?class="better"[^>]*>([^<]*)', page)[1]
    assert float(marked) == pytest.approx(best, abs=10 ** -len(marked.partition(".")[2]))
    assert page.count("<svg") == page.count('class="legend"') > 2
    assert "train/loss = train/mse" in page
    differing = words(tmp_path / "page.html").partition("Settings that differ")[2].partition("Curves")[0]
    assert "optim.lr" in differing
    assert " out " not in differing


def test_curves_for_print_have_a_page_each(ablation, tmp_path):
    report((ablation,), tmp_path / "curves.pdf")
    assert len(re.findall(rb"/Type /Page\b", (tmp_path / "curves.pdf").read_bytes())) > 2


def test_latex_keeps_the_users_text_as_text_and_marks_the_best(tmp_path):
    for number, label in enumerate([r"a_b & \input{x} 5%", "[plain]"]):
        fit(Scripted(errors=(1e-7 * (number + 1),), label=label), tmp_path / "runs" / str(number), steps=1)
    report((tmp_path / "runs",), tmp_path / "table.tex")
    table = (tmp_path / "table.tex").read_text()
    assert r"a\_b \& \textbackslash{}input\{x\} 5\%" in table
    assert re.findall(r"\\mathbf\{(.*)\}\$", table) == [r"1\cdot10^{-7}"]
    if shutil.which("pdflatex"):
        (tmp_path / "paper.tex").write_text(r"\documentclass{article}\begin{document}\input{table}\end{document}")
        subprocess.run(["pdflatex", "-halt-on-error", "paper"], cwd=tmp_path, check=True, capture_output=True)


@pytest.mark.parametrize(("label", "seeds"), [("", ["2"]), ("new", ["1", "1"])])
def test_field_that_was_added_between_two_seeds_counts_only_if_it_is_set(tmp_path, label, seeds):
    old = fit(Scripted(errors=(1,)), tmp_path / "runs" / "old", steps=1)
    settings = yaml.safe_load((old / "config.yaml").read_text())
    del settings["task"]["label"], settings["optim"]["patience"]
    (old / "config.yaml").write_text(yaml.safe_dump(settings))
    fit(Scripted(errors=(1,), label=label), tmp_path / "runs" / "new", steps=1, seed=1)
    report((tmp_path / "runs",), tmp_path / "table.csv")
    assert [row["seeds"] for row in csv.DictReader((tmp_path / "table.csv").open())] == seeds


def test_nan_shows_before_and_after_the_end(out, with_charts):
    task, settings = Scripted(errors=(0.125, math.nan, math.nan, math.nan)), {"steps": 4, "eval": {"every": 1}}
    report((fit(task, out, stop_at=3, **settings),))
    assert "Not finished, at step 3. NaN or infinite since step 2: val/error." in words(out / "report.html")
    assert "val last weights, step 3 error NaN" in words(out / "report.html")
    fit(task, out, **settings)
    assert "val last weights, step 4 error NaN" in words(out / "report.html")
    assert "dotted: resumed" in words(out / "report.html")


def test_best_score_stands_beside_the_last_with_its_step_and_weights(out):
    fit(Scripted(errors=(0.5, 0.125, 0.875)), out, steps=3, ema_decay=0.5, eval={"every": 1, "best": "val/error"})
    assert "val best EMA weights, step 2 error 0.125" in words(out / "report.html")
    assert "val last EMA weights, step 3 error 0.875" in words(out / "report.html")


@pytest.mark.parametrize(
    "values", [(0.0043, 0.085), (0.99997, 0.99999), (1e-9, 3.0), (5e-324, 0.0), (1e308, -1e308), (math.nan, 2e12)]
)
def test_axis_has_labels_that_differ(line_chart, values):
    chart = line_chart("val/score", [list(enumerate(values, 1))], Marks(phases={0: "$x^{", 1: "<b>"}))
    labels = re.findall(r'text-anchor="end">([^<]*)<', chart)
    assert len(set(labels)) == len(labels) >= 2
    assert "<b>" not in chart


def test_thinning_keeps_spikes_and_nan():
    curve = [(step, {700: 9.0, 1500: math.nan}.get(step, 1.0)) for step in range(5000)]
    kept = dict(thinned(curve))
    assert len(kept) < 500
    assert kept[700] == 9
    assert math.isnan(kept[1500])


def test_rates_of_many_groups_are_one_result_and_one_chart(out):
    class Deep(Regression):
        def build_model(self):
            return torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(11)), torch.nn.Linear(4, 1))

    groups = {str(layer): {"lr_scale": 0.5**layer} for layer in range(12)}
    fit(dataclass(Deep)(), out, steps=4, log={"every": 1}, optim={"lr": 0.1, "groups": groups, "schedule": "linear"})
    last = json.loads((out / "metrics.jsonl").read_text().splitlines()[3])
    assert {key: value for key, value in results(out).items() if "/lr" in key} == {"train/lr": last["train/lr/0"]}
    assert words(out / "report.html").count("train/lr") == 1


def test_report_holds_no_credential_or_private_path_from_a_log_or_a_key(tmp_path):
    for number in range(2):
        run = fit(Scripted(errors=(1,)), tmp_path / "My Data" / str(number), steps=1)
        settings = yaml.safe_load((run / "config.yaml").read_text())
        settings["task"]["mix"] = {"/home/alice/set": number}
        (run / "config.yaml").write_text(yaml.safe_dump(settings))
        with (run / "logs" / "process-0.log").open("a") as log:
            log.write(f"2026-01-01 10:00:00,000 WARNING {run}/a.ply is not at https://me:hunter2@example.org/x yet.\n")
    report((run.parent,), tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text().replace("<wbr>", "")
    assert "a.ply is not at" in page
    assert not re.findall("hunter2|alice|My Data", page)


def test_latex_shows_a_variant_with_one_failed_seed_as_nan_and_a_missing_score_as_a_dash(tmp_path):
    for seed, error in enumerate([0.5, math.nan]):
        run = fit(Scripted(errors=(error,)), tmp_path / "runs" / str(seed), steps=1, seed=seed)
        settings = yaml.safe_load((run / "config.yaml").read_text())
        settings["task"]["errors"] = []  # so that they differ in their seed alone
        (run / "config.yaml").write_text(yaml.safe_dump(settings))
    fit(Regression(), tmp_path / "runs" / "plain", steps=1)
    report((tmp_path / "runs",), tmp_path / "table.tex")
    assert r" & 2 & NaN & -- & -- \\" in (tmp_path / "table.tex").read_text()


def test_variants_that_differ_only_in_a_private_path_are_named_by_their_runs(tmp_path):
    for name in ("first", "second"):
        fit(Scripted(errors=(1,), label=str(tmp_path / name / "data")), tmp_path / "runs" / name, steps=1)
    report((tmp_path / "runs",), tmp_path / "table.csv")
    names = [row["variant"] for row in csv.DictReader((tmp_path / "table.csv").open())]
    assert [name.rpartition(" ")[2] for name in names] == ["(first)", "(second)"]
    assert str(tmp_path) not in "".join(names)


@pytest.mark.parametrize(("baseline", "lines"), [(2.5, 1), (100, 0)])
def test_baseline_is_always_named_and_drawn_only_near_the_curve(line_chart, baseline, lines):
    chart = line_chart("val/score", [[(1, 1.0), (2, 2.0)]], Marks(baseline=baseline))
    assert f"baseline {baseline}" in chart
    assert chart.count("stroke-dasharray") == lines


def test_long_run_is_read_with_its_spike_and_its_first_warnings(out):
    fit(Regression(), out, steps=1)
    lines = [json.dumps({"step": step, "train/loss": 9 if step == 700 else 1}) for step in range(13_000)]
    (out / "metrics.jsonl").write_text("\n".join([*lines, ""]))
    (out / "logs" / "process-0.log").write_text("".join(f"date time WARNING number {n}\n" for n in range(11)))
    summary = read_run(out, "run")
    assert len(summary.curves["train/loss"]) < 2000
    assert (700, 9) in summary.curves["train/loss"]
    assert summary.warnings == [*(f"number {n}" for n in range(8)), "logs/process-0.log has 3 more."]


def test_page_that_cannot_be_drawn_does_not_cost_the_results(out, monkeypatch, capsys):
    monkeypatch.setattr("accel_train.reporting.results.report_of", lambda _: 1 / 0)
    assert results(fit(Regression(), out, steps=1))["step"] == 1
    assert "there is no report.html: ZeroDivisionError" in capsys.readouterr().err
