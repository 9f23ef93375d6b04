"""The sentences of the summary at the top of the report.

A sentence that quotes an interval draws its conclusion from that interval alone.
"""

import numpy as np

from shuffletruffle.analysis.perturbations import CLEAN, RELIANCE_TESTS
from shuffletruffle.analysis.protocol import Protocol
from shuffletruffle.analysis.statistics import Estimate, estimate_difference
from shuffletruffle.report.formatting import format_count, format_interval, join_items
from shuffletruffle.report.results import ModelResult, ReportData

SIGNIFICANCE_LEVEL = 0.05
MAX_LISTED = 6
LAYOUT_HEADING = "Dependence on layout"
SOLVER_HEADING = "What the jigsaw solver recovers"
INCONCLUSIVE = "The interval includes zero, so the difference may be chance."
# They follow from the variant, or do not affect training.
UNCOMPARED_PARAMS = ("variant", "solver", "validate_every", "gap_seed", "gap_images")


def summarize_results(report_data: ReportData) -> dict[str, list[str]]:
    """Return the sentences that summarize `report_data`, by heading. Empty sections are omitted."""
    sections = {
        "Models": describe_variants(report_data),
        "Best model": describe_best_models(report_data),
        "Effect of the perturbations": describe_perturbation_effects(report_data),
        LAYOUT_HEADING: describe_layout_dependence(report_data),
        "Feature reliance": describe_reliance(report_data),
        SOLVER_HEADING: describe_recoveries(report_data),
        "Invariant models against their baselines": describe_baseline_gaps(report_data),
    }
    return {heading: sentences for heading, sentences in sections.items() if sentences}


def describe_variants(report_data: ReportData) -> list[str]:
    patch_sizes = {result.get_tag("variant"): result.patch_size for result in report_data.results if result.training}
    sentences = []
    for variant, patch_size in patch_sizes.items():
        if patch_size:
            sentences.append(
                f"The “{variant}” models are permutation-invariant by construction: "
                f"shuffling {patch_size}-pixel patches cannot change their predictions."
            )
        else:
            sentences.append(f"The “{variant}” models are not permutation-invariant: they can use patch positions.")
    if any(result.has_solver for result in report_data.results):
        sentences.append("A model with a jigsaw solver reassembles the patches before it classifies the image.")
    return sentences


def describe_best_models(report_data: ReportData) -> list[str]:
    if len(report_data.distinct_results) < 2:
        return []
    tests = [CLEAN, *report_data.main_tests] if report_data.has_labels else report_data.main_tests
    return [describe_best_model(report_data, test) for test in tests]


def describe_best_model(report_data: ReportData, test: str) -> str:
    best, *others = sorted(report_data.distinct_results, key=lambda result: -result.estimates[test].value)
    comparisons = [report_data.comparison_index[test, best.name, other.name] for other in others]
    tied_names = [comparison.other for comparison in comparisons if comparison.p_corrected >= SIGNIFICANCE_LEVEL]
    distinction = "the highest accuracy" if report_data.has_labels else "the most unchanged predictions"
    condition = describe_condition(report_data.protocol, test)
    claim = f"{best.name} has {distinction} {condition}: {best.estimates[test].value:.1f}%."
    if tied_names:
        rivals = join_items(tied_names, MAX_LISTED)
        return f"{claim} Its lead over {rivals} is not significant after correction for multiple comparisons."
    return f"{claim} Its lead is statistically significant."


def describe_perturbation_effects(report_data: ReportData) -> list[str]:
    if not report_data.main_tests:
        return []
    results = [result for result in report_data.distinct_results if not (result.training and result.patch_size)]
    return truncate_sentences([describe_effects(report_data, result) for result in results], MAX_LISTED)


def describe_effects(report_data: ReportData, result: ModelResult) -> str:
    """State the scores of `result` under the main tests, and under the most harmful one if that is another."""
    protocol = report_data.protocol
    scores = {test: round(estimate.value, 1) for test, estimate in result.estimates.items()}
    conditions = {test: describe_condition(protocol, test) for test in scores}
    tests = report_data.main_tests
    if not report_data.has_labels:
        clauses = [f"{100 - scores[test]:.1f}% of its predictions {conditions[test]}" for test in tests]
        sentence = f"{result.name} changes {join_items(clauses)}."
    elif all(scores[test] < scores[CLEAN] for test in tests):
        clauses = [f"to {scores[test]:.1f}% {conditions[test]}" for test in tests]
        sentence = f"{result.name} drops from {scores[CLEAN]:.1f}% {join_items(clauses)}."
    else:
        clauses = [f"{scores[test]:.1f}% {conditions[test]}" for test in [CLEAN, *tests]]
        sentence = f"{result.name} scores {join_items(clauses)}."
    worst_test = min([CLEAN, *tests, *protocol.tests], key=scores.__getitem__)
    if worst_test in [CLEAN, *tests]:
        return sentence
    return f"{sentence} Its lowest score is {scores[worst_test]:.1f}%, {conditions[worst_test]}."


def describe_layout_dependence(report_data: ReportData) -> list[str]:
    """Compare the models' mean drops over all shuffles: the largest with the next, and with the smallest."""
    shuffles = report_data.shuffles
    # The pipeline's invariant models are described under their own heading.
    results = [result for result in report_data.distinct_results if not (result.training and result.patch_size)]
    if not (shuffles and results):
        return []
    drops = {result.name: result.estimate_drop(shuffles) for result in results}
    results.sort(key=lambda result: -drops[result.name].value)
    scope = f"Averaged over the {len(shuffles)} shuffles" if len(shuffles) > 1 else "Under the shuffle"
    losses = [
        f"{drops[result.name].value:z.1f} for {result.name} ({format_interval(drops[result.name])})"
        for result in results
    ]
    sentences = [
        f"{scope}, the drop in {report_data.score_name.lower()}, in points, is {join_items(losses, MAX_LISTED)}."
    ]
    first, *others = results
    for other in {result.name: result for result in others[:1] + others[-1:]}.values():
        differences = first.predictions.compute_drops(shuffles) - other.predictions.compute_drops(shuffles)
        excess = estimate_difference(differences, limit=2)
        amount = f"{excess.value:z.1f} points more ({format_interval(excess)})"
        if excess.excludes_zero:
            sentences.append(f"{first.name} depends more on layout than {other.name}: it loses {amount}.")
        else:
            sentences.append(f"Compared with {other.name}, {first.name} loses {amount}. {INCONCLUSIVE}")
    return sentences


def describe_reliance(report_data: ReportData) -> list[str]:
    """State each model's relative score under the first test of each feature."""
    if not report_data.has_reliance_tests:
        return []
    tests: dict[str, str] = {}
    for test, feature in RELIANCE_TESTS.items():
        tests.setdefault(feature, test)
    sentences = []
    for result in report_data.distinct_results:
        if result.estimates[CLEAN].value:
            clauses = [
                f"{result.estimate_relative_score(test).value:.0%} without {feature} ({test})"
                for feature, test in tests.items()
            ]
            subject = "its accuracy" if report_data.has_labels else "its predictions"
            sentences.append(f"The fraction of {subject} that {result.name} keeps is {join_items(clauses)}.")
    return truncate_sentences(sentences, MAX_LISTED)


def describe_recoveries(report_data: ReportData) -> list[str]:
    """Describe each model with a jigsaw solver against the same classifier without it."""
    pairs = [
        (result, baseline)
        for result in report_data.results
        if result.has_solver
        and (baseline := report_data.find_baseline(result))
        and (result.name_without_solver or result.shares_classifier(baseline))
    ]
    return truncate_sentences([describe_recovery(report_data, *pair) for pair in pairs], MAX_LISTED)


def describe_recovery(report_data: ReportData, result: ModelResult, baseline: ModelResult) -> str:
    protocol = report_data.protocol
    undone = [test for test in report_data.shuffles if result.is_invariant_to(protocol.get_perturbation(test))]
    sentences = []
    if undone:
        test = undone[-1]
        before = baseline.predictions.compute_scores(test)
        # Without labels, a model is scored against its own clean predictions, which any solver would reproduce.
        expected = baseline.predictions.clean.expected
        after = np.mean([arrays.predicted == expected for arrays in result.predictions.draws[test]], axis=0)
        subject = baseline.name if report_data.has_labels else f"the unchanged predictions of {baseline.name}"
        sentences.append(
            f"The solver takes {subject} from {before.mean():.1%} to {after.mean():.1%} "
            f"{describe_condition(protocol, test)}: {describe_change(estimate_difference(after - before))}. "
            f"It restores {result.metrics[test]['restored']:.1f}% of the images exactly."
        )
    if report_data.has_labels:
        change = describe_change(estimate_gap(report_data, CLEAN, result, baseline))
        sentences.append(f"On the original images, it changes the accuracy of {baseline.name} by {change}.")
    if others := [test for test in report_data.shuffles if test not in undone]:
        sentences.append(f"It moves {result.patch_size}-pixel patches, and so cannot undo {join_items(others)}.")
    return " ".join(sentences) or f"None of the perturbations is a shuffle that {result.name} could undo."


def estimate_gap(report_data: ReportData, test: str, result: ModelResult, baseline: ModelResult) -> Estimate:
    comparison = report_data.comparison_index[test, result.name, baseline.name]
    return Estimate(comparison.difference, comparison.low, comparison.high)


def describe_change(change: Estimate) -> str:
    return f"{change.value:+z.1f} points ({format_interval(change)})"


def describe_baseline_gaps(report_data: ReportData) -> list[str]:
    sentences = [
        describe_baseline_gap(report_data, result, baseline)
        for result in report_data.results
        if result.patch_size and result.training and (baseline := report_data.find_baseline(result))
    ]
    return truncate_sentences(sentences, 2 * MAX_LISTED)


def describe_baseline_gap(report_data: ReportData, result: ModelResult, baseline: ModelResult) -> str:
    gap = estimate_gap(report_data, CLEAN, result, baseline)
    direction = "less" if gap.value < 0 else "more"
    magnitude = Estimate(-gap.value, -gap.high, -gap.low) if gap.value < 0 else gap
    sentence = (
        f"{result.name} is {magnitude.value:z.1f} percentage points {direction} accurate than {baseline.name} "
        f"on the original images ({format_interval(magnitude)})."
    )
    return f"{sentence} {describe_confounders(result, baseline) if gap.excludes_zero else INCONCLUSIVE}"


def describe_confounders(result: ModelResult, baseline: ModelResult) -> str:
    """State what, apart from invariance, distinguishes the trained models `result` and `baseline`."""
    assert result.training
    assert baseline.training
    if result.shares_classifier(baseline):
        return "They share one classifier, so the solver causes the gap."
    params, baseline_params = result.training["params"], baseline.training["params"]
    groups = {
        key.partition(".")[0]: None for key in params | baseline_params if params.get(key) != baseline_params.get(key)
    }
    differences = [f"“{group}”" for group in groups if group not in UNCOMPARED_PARAMS]
    counts = result.training["parameters"], baseline.training["parameters"]
    if counts[0] != counts[1]:
        differences.insert(0, f"size ({format_count(counts[0], 'parameter')} against {counts[1]:,})")
    if not differences:
        return "They have the same size and training settings."
    return f"Invariance may not be the cause, since they also differ in {join_items(differences)}."


def describe_condition(protocol: Protocol, test: str) -> str:
    """Return `test` of `protocol` as an adverbial phrase, such as "when 8-pixel patches are shuffled"."""
    if test == CLEAN:
        return "on the original images"
    perturbation = protocol.get_perturbation(test)
    if perturbation.is_shuffle:
        match perturbation.steps[0].arguments:
            case {"grid": grid_size}:
                return f"when the {grid_size}×{grid_size} grid of patches is shuffled"
            case {"grid_rows": row_count, "grid_columns": column_count}:
                return f"when the {row_count}×{column_count} grid of patches is shuffled"
            case {"patch": patch_size}:
                return f"when {patch_size}-pixel patches are shuffled"
    return f"under the perturbation “{perturbation.description}”"


def truncate_sentences(sentences: list[str], max_count: int) -> list[str]:
    if len(sentences) <= max_count:
        return sentences
    return [*sentences[:max_count], "The tables below cover the remaining models."]
