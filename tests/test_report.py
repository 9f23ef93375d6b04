"""The report: its summary, page, exports and charts."""

import re
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import sync_playwright

from shuffletruffle.analysis.drawing import truncate_name
from shuffletruffle.analysis.protocol import Protocol
from shuffletruffle.params.base import flatten_keys
from shuffletruffle.report.error_analysis import ErrorAnalysis
from shuffletruffle.report.families import group_families
from shuffletruffle.report.figures import list_charts
from shuffletruffle.report.methods import compose_methods
from shuffletruffle.report.page import write_report
from shuffletruffle.report.published import PUBLISHED_ACCURACIES, describe_deviations
from shuffletruffle.report.results import ModelResult, ReportData
from shuffletruffle.report.summary import summarize_results
from tests.support import INPUTS, create_synthetic_predictions, load_pipeline_config

NAMES_NEEDING_ESCAPES = ["<script>alert(1)</script>", "=cmd|' /C calc'!A0", r"50% \input{x} & $y_z#", "[ok]", "-1+2"]
BASELINES = "Invariant models against their baselines"
A4_CONTENT_WIDTH = 688  # In CSS pixels, without the page margins.


def create_report_data(model_names, classes, image_count=300, tests=("p16", "p8"), repeats=1):
    protocol = Protocol.parse(tests, seed=7, repeats=repeats)
    results = [
        ModelResult(
            name,
            create_synthetic_predictions(seed, 0.9 - seed / 80, image_count, protocol.tests, classes, repeats),
            INPUTS,
        )
        for seed, name in enumerate(model_names)
    ]
    image_names = [f"@{index}.png" for index in range(image_count)]
    settings = {"device": "<i>", "split.train": 40000.0}
    return ReportData(results, NAMES_NEEDING_ESCAPES[0], protocol, protocol.tests[:2], image_names, settings)


def create_trained_result(name, variant, accuracy, family="cnn", classifier_key=None, parameters=1000, **params):
    tags = {"family": family, "variant": variant}
    record = {"tags": tags, "params": params, "parts": {"classifier": classifier_key or name}, "parameters": parameters}
    patch_size = {"d": 16, "n": 8}.get(variant)
    return ModelResult(name, create_synthetic_predictions(0, accuracy, 2000), INPUTS, patch_size, training=record)


def create_result(name, correct_counts, image_count=400, **fields):
    """Return a result in which, under each test, the first `correct_counts[test]` images are classified correctly."""
    predictions = create_synthetic_predictions(0, 1.0, image_count, tests=[])
    clean = predictions.clean
    draws = {
        test: [replace(clean, predicted=(clean.expected + (np.arange(image_count) >= count)) % 10)]
        for test, count in correct_counts.items()
    }
    return ModelResult(name, replace(predictions, draws=draws), INPUTS, **fields)


def build_summary(*results):
    protocol = Protocol.parse(results[0].predictions.draws)
    return summarize_results(ReportData(list(results), "", protocol, protocol.tests[-1:], [], {}))


@pytest.fixture(scope="module")
def lineup():
    results = [
        create_trained_result("other_cnn", "plain", 0.7),
        create_trained_result("plain_cnn", "plain", 0.9, classifier_key="shared"),
        create_trained_result("plain_fc", "plain", 0.5, "fc"),
        create_trained_result("n_cnn", "n", 0.8, classifier_key="shared"),
        create_trained_result("d_fc", "d", 0.5, "fc"),
    ]
    return {result.name: result for result in results}


@pytest.fixture(scope="module")
def summary(lineup):
    return build_summary(*lineup.values())


@pytest.fixture(scope="module")
def report_data():
    return create_report_data(NAMES_NEEDING_ESCAPES, NAMES_NEEDING_ESCAPES)


@pytest.fixture(scope="module")
def report_directory(report_data, tmp_path_factory):
    return write_report(report_data, tmp_path_factory.mktemp("report")).parent


def test_summary_states_the_patch_size_of_each_invariant_variant(summary):
    assert re.search("“n” models are permutation-invariant.* 8-pixel patches", summary["Models"][1])


def test_summary_names_the_best_model(summary):
    assert summary["Best model"][0].startswith("plain_cnn has the highest accuracy on the original images")


def test_summary_states_the_accuracy_before_and_after_a_shuffle(lineup, summary):
    clean, shuffled = (lineup["plain_fc"].metrics[test]["accuracy"] for test in ("clean", "p8"))
    expected = f"plain_fc drops from {clean:.1f}% to {shuffled:.1f}% when 8-pixel patches are shuffled."
    assert expected in summary["Effect of the perturbations"]


def test_summary_does_not_call_unchanged_accuracy_a_drop():
    assert build_summary(create_result("model", {"clean": 400, "g4": 400}))["Effect of the perturbations"] == [
        "model scores 100.0% on the original images and 100.0% when the 4×4 grid of patches is shuffled."
    ]


def test_summary_compares_an_invariant_model_with_the_baseline_that_shares_its_classifier(lineup, summary):
    expected = lineup["plain_cnn"].estimates["clean"].value - lineup["n_cnn"].estimates["clean"].value
    pattern = r"n_cnn is (\S+) percentage points less accurate than plain_cnn .* They share one classifier.*"
    assert float(re.fullmatch(pattern, summary[BASELINES][0])[1]) == pytest.approx(expected, abs=0.051)


def test_summary_flags_a_difference_whose_interval_includes_zero(summary):
    assert re.fullmatch(r"d_fc is 0\.0 percentage points .* plain_fc .* may be chance\.", summary[BASELINES][1])


def test_summary_names_what_else_differs_from_the_baseline():
    baseline = create_trained_result("plain_cnn", "plain", 0.9, parameters=25_000, **{"augment.mix": 1})
    (sentence,) = build_summary(baseline, create_trained_result("n_cnn", "n", 0.8))[BASELINES]
    assert sentence.endswith("they also differ in size (1,000 parameters against 25,000) and “augment”.")


def test_summary_says_which_model_depends_more_on_layout():
    robust = create_result("robust", {"clean": 300, "g2": 280, "g4": 240, "grey": 0})
    fragile = create_result("fragile", {"clean": 380, "g2": 300, "g4": 140, "grey": 380})
    pattern = r"fragile depends more on layout than robust: it loses 30\.0 points more \(95% CI 2\d\.\d to 3\d\.\d\)\."
    assert re.fullmatch(pattern, build_summary(robust, fragile)["Dependence on layout"][1])


def test_summary_does_not_rank_models_that_depend_equally_on_layout():
    results = [create_result(name, {"clean": 300, "g4": count}) for name, count in {"a": 200, "b": 201}.items()]
    assert build_summary(*results)["Dependence on layout"][1].endswith("may be chance.")


@pytest.fixture(scope="module")
def solver_summary():
    plain = create_result("net", {"clean": 380, "g3": 200, "g4": 100})
    options = {"patch_size": 8, "has_solver": True, "name_without_solver": "net"}
    return build_summary(plain, create_result("net+solver", {"clean": 376, "g3": 200, "g4": 376}, **options))


def test_summary_says_what_a_solver_recovers_and_what_it_cannot(solver_summary):
    (sentence,) = solver_summary["What the jigsaw solver recovers"]
    assert re.match(r"The solver takes net from 25\.0% to 94\.0% when the 4×4 .*: \+69\.0 points \(95% CI", sentence)
    assert sentence.endswith("cannot undo g3.")


def test_solver_without_labels_is_scored_against_the_predictions_of_the_plain_model():
    plain = create_result("net", {"clean": 400, "g4": 100})
    solved = create_result(
        "net+solver", {"clean": 200, "g4": 200}, patch_size=8, has_solver=True, name_without_solver="net"
    )
    draws = {test: [replace(arrays, expected=arrays.predicted)] for test, (arrays,) in solved.predictions.draws.items()}
    results = [
        replace(plain, predictions=replace(plain.predictions, labelled=False)),
        replace(solved, predictions=replace(solved.predictions, labelled=False, draws=draws)),
    ]
    assert "from 25.0% to 50.0%" in build_summary(*results)["What the jigsaw solver recovers"][0]


def test_summary_does_not_rank_a_model_against_its_own_copy(solver_summary):
    assert "Best model" not in solver_summary
    assert len(solver_summary["Dependence on layout"]) == 1


@pytest.mark.parametrize(
    ("tests", "expected"),
    [
        ("p16 g4 noise5", {"patch_size": "clean p16 g4"}),
        ("drop8 drop8_25 drop4 grey gray", {"curve_dropN_50": "drop8 drop4", "curve_drop8_N": "drop8 drop8_25"}),
        ("blur0.5 blur2 jpeg10 jpeg90", {"curve_blurN": "blur0.5 blur2", "curve_jpegN": "jpeg10 jpeg90"}),
        ("g2+grey g4+grey g2x4 g4x8", {"curve_gN+grey": "g2+grey g4+grey", "curve_g2x4": "g2x4 g4x8"}),
    ],
)
def test_every_family_with_two_strengths_gets_a_curve(tests, expected):
    families = group_families(Protocol.parse(tests.split()).perturbations, [32])
    assert {family.name: " ".join(family.ticks) for family in families} == expected


def test_grids_and_patch_sizes_get_separate_curves_if_image_sizes_differ():
    families = group_families(Protocol.parse(["p16", "g4"]).perturbations, [32, 224])
    assert [[tick.label for tick in family.ticks.values()] for family in families] == [
        ["original", "16"],
        ["original", "1/4"],
    ]


def get_bar_lengths(chart):
    return [bar.get_width() for bar in chart.draw().axes[0].patches]


def test_comparison_chart_has_a_bar_for_every_test():
    report_data = create_report_data(["a"], ["x", "y"], tests=["reliance", "noise5", "jpeg50", "g4+grey"])
    expected = [row["accuracy"] for row in report_data.results[0].metrics.values()]
    assert get_bar_lengths(list_charts(report_data)["scores"][0]) == pytest.approx(expected)


def test_reliance_chart_shows_the_relative_accuracies():
    report_data = create_report_data(["a"], ["x", "y"], tests=["reliance"])
    expected = [report_data.results[0].metrics[test]["relative_accuracy"] for test in report_data.protocol.tests]
    assert get_bar_lengths(*list_charts(report_data)["reliance"]) == pytest.approx(expected)


def test_class_table_is_sorted_by_drop():
    rows = ErrorAnalysis(create_synthetic_predictions(0, 0.9)).listed_rows
    drops = [row.scores[0] - np.mean(row.scores[1:]) for row in rows]
    assert [row.drop for row in rows] == pytest.approx(sorted(drops, reverse=True), abs=1e-5)


@pytest.mark.parametrize(("failing_count", "listed_count"), [(3, 3), (30, 0)])
def test_long_class_table_omits_ties_and_classes_that_lose_nothing(failing_count, listed_count):
    predictions = create_synthetic_predictions(0, 1.0, 100, tests=[], classes=list(map(str, range(100))))
    shuffled = replace(predictions.clean, predicted=predictions.clean.expected + (np.arange(100) < failing_count))
    errors = ErrorAnalysis(replace(predictions, draws=predictions.draws | {"g4": [shuffled]}))
    assert (len(errors.listed_rows), len(errors.next_rows)) == (listed_count, failing_count - listed_count)


def test_wordnet_id_is_shown_as_a_name():
    errors = ErrorAnalysis(create_synthetic_predictions(0, 0.9, classes=["n01440764", "my_class"]))
    assert [errors.get_class_name(label) for label in (0, 1)] == ["tench", "my_class"]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("vit_base_patch16_224.augreg2_in21k_ft_in1k", "vit_base…in21k_ft_in1k"),
        ("German short-haired pointer puppy", "German short…pointer puppy"),
        ("x" * 40, f"{'x' * 13}…{'x' * 14}"),
    ],
)
def test_long_name_is_cut_between_words(name, expected):
    assert truncate_name(name) == expected


def test_methods_state_the_preprocessing_draws_and_statistics():
    text = " ".join(compose_methods(create_report_data(["a", "b"], ["x", "y"], tests=["g3", "noise5"], repeats=5)))
    expected_phrases = [
        "in fp32",
        "mean (0.5, 0.4, 0.3)",
        "drawn 5 times per image, from seed 7",
        "margin is unchanged",
    ]
    expected_phrases += ["unit is the image", "Holm's method for 3 comparisons", "Gaussian noise, sigma 5/255"]
    assert [phrase for phrase in expected_phrases if phrase not in text] == []


def test_every_link_of_the_page_has_a_target(report_directory):
    page = (report_directory / "report.html").read_text()
    links = set(re.findall(r'href="(?!data:)(.*?)"', page))
    targets = {f"#{name}" for name in re.findall(r'id="(.*?)"', page)} | {
        file.name for file in report_directory.iterdir()
    }
    assert {"#methods", "audit.csv", "methods.tex", "comparison.pdf"} <= links <= targets


def test_page_writes_a_whole_number_without_a_decimal(report_directory):
    assert "<td>40000</td>" in (report_directory / "report.html").read_text()


def test_page_escapes_html_in_names(report_directory):
    page = (report_directory / "report.html").read_text()
    assert "&lt;script&gt;alert(1)" in page
    assert "<script" not in page
    assert "<i>" not in page


def test_page_embeds_all_of_its_images(report_directory):
    page = (report_directory / "report.html").read_text()
    assert page.count("src=") == page.count('src="data:') > 2


def test_audit_csv_agrees_with_predictions_csv(report_directory):
    predictions = pd.read_csv(report_directory / "predictions.csv")
    is_correct = predictions.label == predictions.predicted
    expected = 100 * is_correct.groupby([predictions.model, predictions.test], sort=False).mean()
    assert list(pd.read_csv(report_directory / "audit.csv").accuracy) == pytest.approx(list(expected))


def test_audit_csv_agrees_with_the_scores_on_the_page(report_data, report_directory):
    expected = [report_data.results[0].estimates[test].value for test in report_data.tests]
    assert list(pd.read_csv(report_directory / "audit.csv").accuracy[:3]) == pytest.approx(expected)


def test_pairs_csv_has_a_row_per_pair_of_models_and_perturbation(report_directory):
    pairs = pd.read_csv(report_directory / "pairs.csv")
    assert len(pairs) == 10 * 3
    assert list(pairs)[:5] == ["test", "model", "other", "difference", "p"]


@pytest.mark.parametrize("name", ["audit.csv", "classes.csv", "pairs.csv", "predictions.csv"])
def test_csv_file_contains_no_spreadsheet_formula(report_directory, name):
    text_cells = pd.read_csv(report_directory / name).select_dtypes(exclude="number").stack()
    assert not text_cells.str.match(r"[=+\-@]").any()


def test_each_chart_is_saved_as_svg_and_pdf(report_directory):
    for suffix in ("svg", "pdf"):
        assert {chart.stem for chart in report_directory.glob(f"*.{suffix}")} == {"comparison", "patch_size"}


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs LaTeX")
def test_latex_files_compile(report_directory, tmp_path):
    for name in ("table.tex", "methods.tex"):
        shutil.copy(report_directory / name, tmp_path)
    document = r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{table}\input{methods}\end{document}"
    result = subprocess.run(["pdflatex", "-halt-on-error", document], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


@pytest.mark.browser
@pytest.mark.parametrize(("model_count", "class_count"), [(1, 2), (9, 10), (30, 1000)])
def test_page_renders_offline_at_laptop_phone_and_print_widths(tmp_path, model_count, class_count):
    model_names = [f"模型_{'a_rather_long_name_' * 3}{index}" for index in range(model_count)]
    classes = [f"class 類 number {index}" for index in range(class_count)]
    report = write_report(create_report_data(model_names, classes, 2000, ["p16", "p8", "reliance"], 2), tmp_path)
    requested_urls = []
    with sync_playwright() as playwright:
        options = {"executable_path": shutil.which("chromium"), "args": ["--disable-background-networking"]}
        page = playwright.chromium.launch(**options).new_page()
        page.on("request", lambda request: requested_urls.append(request.url))
        page.goto(report.as_uri())
        page.evaluate("document.querySelectorAll('details').forEach(element => element.open = true)")
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        for media, width in (("screen", 1280), ("screen", 390), ("print", A4_CONTENT_WIDTH)):
            page.emulate_media(media=media)
            page.set_viewport_size({"width": width, "height": 900})
            assert page.evaluate("document.documentElement.scrollWidth") <= width, media
            if width == 390:  # The model names stay visible when the table is scrolled horizontally.
                page.evaluate("document.querySelector('#accuracy .wide').scrollLeft = 999")
                assert page.locator("#accuracy tbody th").first.bounding_box()["x"] >= 0
    assert [url for url in requested_urls if not url.startswith("data:")] == [report.as_uri()]


def test_legend_shows_a_name_that_starts_with_an_underscore():
    report_data = create_report_data(["_base"], ["a", "b"])
    assert list_charts(report_data)["curves"][0].draw().legends[0].get_texts()[0].get_text() == "_base"


def get_full_params(name):
    config = load_pipeline_config("full")
    split_params = {"split": config.current_profile.split.model_dump(exclude={"seed"})}
    params = flatten_keys(config.get_training_config(name).to_params() | split_params)
    return {key: value for key, value in params.items() if value is not None}


@pytest.mark.parametrize("name", PUBLISHED_ACCURACIES)
def test_recorded_study_settings_equal_the_full_profile(name):
    assert describe_deviations(name, get_full_params(name)) == []


def test_published_accuracy_is_marked_if_the_model_deviates_from_the_study(tmp_path):
    results = []
    for name, overrides in {"plain_fc": {"lr": 0.5}, "n_fc": {"seed": 1}}.items():
        record = {"params": get_full_params(name) | overrides, "tags": {}, "parts": {}, "parameters": 1}
        record |= {"train_seconds": 1, "histories": {"classifier": []}}
        results.append(ModelResult(name, create_synthetic_predictions(0, 0.9), INPUTS, training=record))
    report_data = ReportData(
        results,
        "",
        Protocol.parse(["p16", "p8"]),
        ["p8"],
        list(map(str, range(300))),
        {},
        published=PUBLISHED_ACCURACIES,
    )
    page = write_report(report_data, tmp_path).read_text()
    assert "<b>plain_fc</b>: lr 0.5 (study: 0.0003)</li></ul>" in page
    assert "published 65.62 †" in page
    assert "published 70.62<" in page
