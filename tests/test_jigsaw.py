"""The jigsaw solver, on planted scores and on synthetic images."""

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode

from shuffletruffle.data.patches import permute_patches, shuffle_patches, sort_patches
from shuffletruffle.models.jigsaw import solver as solver_module
from shuffletruffle.models.jigsaw.belief_propagation import refine_order
from shuffletruffle.models.jigsaw.sinkhorn import compute_match_probabilities
from shuffletruffle.models.jigsaw.solver import JigsawSolver, SolverSettings, score_order, search_arrangement
from shuffletruffle.params.recipe import Recipe, Schedule
from shuffletruffle.training.loop import Trainer, TrainingTask

PATCH_SIZE = 4


def create_checkered_images(count, side, seed):
    """Return smooth images with alternate pixels inverted, so that matching edges are dissimilar."""
    coarse = torch.rand(count, 3, side + 1, side + 1, generator=torch.Generator().manual_seed(seed))
    smooth = F.interpolate(coarse, side * PATCH_SIZE, mode="bicubic", align_corners=True).clamp(0, 1)
    coordinates = torch.arange(side * PATCH_SIZE)
    return (255 * smooth.where((coordinates[:, None] + coordinates) % 2 == 0, 1 - smooth)).byte()


def create_planted_scores(count, side, margin):
    """Return scores and random orders, whose adjacent pairs score `margin` standard deviations above the rest."""
    generator = torch.Generator().manual_seed(side)
    patch_count = side**2
    orders = torch.rand(count, patch_count, generator=generator).argsort()
    scores = torch.randn(count, 2, patch_count, patch_count, generator=generator)
    for (right, below), grid in zip(scores, orders.view(count, side, side), strict=True):
        right[grid[:, :-1], grid[:, 1:]] += margin
        below[grid[:-1], grid[1:]] += margin
    return margin * (scores - margin / 2), orders  # The true log odds.


def restore_images(solver, images):
    sorted_images = sort_patches(images, solver.patch_size)
    order, confidence = solver(sorted_images)
    return permute_patches(sorted_images, solver.patch_size, order), confidence


def compute_match_rate(first, second):
    """Return the fraction of items that are exactly equal in `first` and `second`."""
    return (first == second).flatten(1).all(1).float().mean()


def create_untrained_solver(patch_size):
    torch.manual_seed(0)
    return JigsawSolver(SolverSettings(width=32, repairs=2), patch_size)


@pytest.fixture(scope="module")
def solver():
    solver = create_untrained_solver(PATCH_SIZE)
    images = create_checkered_images(200, 10, seed=0)
    schedule = Schedule(decay="linear", warmup=0.05, start=0, end=0)
    recipe = Recipe(epochs=12, batch_size=4, lr=0.02, weight_decay=0.05, optimizer="muon", schedule=schedule)
    labels = torch.zeros(len(images), dtype=torch.long)
    task = TrainingTask("solver", solver, lambda batch, _: (solver.compute_loss(batch), {}), images, labels, 1)
    Trainer(task, recipe, 0).fit()
    return solver


@pytest.mark.parametrize("side", [2, 3, 8, 16])
def test_search_finds_a_planted_optimum(side):
    scores, orders = create_planted_scores(3, side, margin=4)
    assert torch.equal(search_arrangement(scores, repairs=2).order, orders)


def test_refinement_solves_more_puzzles_and_never_lowers_the_score():
    scores, orders = create_planted_scores(40, 6, margin=2.2)
    greedy_order, refined_order = (search_arrangement(scores, repairs).order for repairs in (0, 3))
    assert (score_order(scores, refined_order) >= score_order(scores, greedy_order)).all()
    assert compute_match_rate(refined_order, orders) > compute_match_rate(greedy_order, orders) + 0.1


def test_belief_propagation_corrects_a_shifted_block():
    scores, orders = create_planted_scores(4, 8, margin=4)
    grids = orders.view(4, 8, 8).clone()
    grids[:, :2] = grids[:, :2].roll(3, 2)
    assert torch.equal(refine_order(compute_match_probabilities(scores), grids.flatten(1)), orders)


@pytest.mark.parametrize("score", [-1e4, 0.0, 1e4])
def test_uniform_scores_give_a_permutation_with_low_confidence(score):
    order, confidence = search_arrangement(torch.full((1, 2, 25, 25), score), repairs=2)
    assert sorted(order[0].tolist()) == list(range(25))
    assert 0 <= confidence.item() < 0.2


@pytest.mark.parametrize("side", [2, 5, 8, 16])
def test_trained_solver_restores_unseen_images_at_any_grid_size(solver, side):
    images = create_checkered_images(10, side, seed=1)
    assert compute_match_rate(restore_images(solver, images)[0], images) >= 0.9


def test_untrained_solver_fails_on_most_images():
    images = create_checkered_images(10, 8, seed=1)
    assert compute_match_rate(restore_images(create_untrained_solver(PATCH_SIZE), images)[0], images) < 0.5


def test_confidence_separates_images_from_noise(solver):
    images = create_checkered_images(5, 6, seed=2)
    noise = torch.randint(256, images.shape, generator=torch.Generator().manual_seed(0)).byte()
    assert restore_images(solver, noise)[1].max() < 0.5 < restore_images(solver, images)[1].min()


def test_uniform_and_duplicate_patches_restore_identically_from_any_permutation(solver):
    images = create_checkered_images(3, 3, seed=3).repeat(1, 1, 2, 2)
    images[0] = 255
    images[1, :, :13] = 0
    first, second = (restore_images(solver, shuffle_patches(images, PATCH_SIZE, seed))[0] for seed in (0, 1))
    assert torch.equal(first, second)
    assert torch.equal(sort_patches(first, PATCH_SIZE), sort_patches(images, PATCH_SIZE))


@pytest.fixture
def noisy_images():
    images = create_checkered_images(8, 5, seed=4)
    noise = torch.randint(40, images.shape, generator=torch.Generator().manual_seed(0)).byte()
    images[::2] = images[::2] // 2 + noise[::2]  # Noisy enough to need refinement.
    return images


def test_solving_leaves_the_global_random_state_unchanged(solver, noisy_images):
    state = torch.get_rng_state()
    solver(noisy_images)
    assert torch.equal(torch.get_rng_state(), state)


def test_result_does_not_depend_on_the_batch(solver, noisy_images, monkeypatch):
    batched = solver(noisy_images)
    monkeypatch.setattr(solver_module, "SEARCH_CHUNK_PAIRS", 25**2)  # One image at a time.
    unbatched = solver(noisy_images)
    assert torch.equal(unbatched.order, batched.order)
    torch.testing.assert_close(unbatched.confidence, batched.confidence, atol=1e-3, rtol=0)


@pytest.mark.parametrize("patch_size", [2, 7, 112])
def test_any_patch_size_trains_and_solves_under_autocast(patch_size):
    solver = create_untrained_solver(patch_size)
    images = torch.randint(256, (2, 3, 2 * patch_size, 2 * patch_size)).byte()
    with torch.autocast("cpu", torch.bfloat16):
        loss = solver.compute_loss(images)
        arrangement = solver(images)
    loss.backward()
    assert all(parameter.grad.isfinite().all() and parameter.grad.any() for parameter in solver.parameters())
    assert torch.equal(arrangement.confidence, solver(images).confidence)


def test_loss_needs_no_host_synchronization():
    """A CUDA graph cannot capture a read on the host. Such a read fails on fake tensors, which have no values."""
    with FakeTensorMode():
        assert (
            create_untrained_solver(PATCH_SIZE).compute_loss(torch.zeros(2, 3, 40, 40, dtype=torch.uint8)).shape == ()
        )


@pytest.mark.parametrize("shape", [(68, 68), (4, 4), (18, 18), (16, 32)])
def test_unsupported_grid_is_rejected(shape):
    solver = create_untrained_solver(PATCH_SIZE)
    images = torch.zeros(1, 3, *shape, dtype=torch.uint8)
    for call in (solver, solver.compute_loss):
        with pytest.raises(ValueError, match="2×2 to 16×16 whole patches"):
            call(images)


def test_empty_batch_gives_an_empty_arrangement():
    order, confidence = create_untrained_solver(PATCH_SIZE)(torch.zeros(0, 3, 12, 12, dtype=torch.uint8))
    assert (order.shape, confidence.shape) == ((0, 9), (0,))
