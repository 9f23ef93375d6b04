"""`upgrade` replaces a project's copy of the library with a pin, and keeps the user's additions."""

import io
import json
import tarfile

import numpy as np
import pytest

import shuffletruffle
from shuffletruffle.analysis.metrics import compute_metrics
from shuffletruffle.analysis.perturbations import Perturbation
from shuffletruffle.commands.merging import read_release
from shuffletruffle.commands.project import init_project
from shuffletruffle.commands.upgrade import upgrade_project
from shuffletruffle.errors import UserError
from shuffletruffle.files import write_text
from shuffletruffle.params.base import read_yaml
from shuffletruffle.pipeline.config import PipelineConfig
from shuffletruffle.pipeline.stage_plans import load_plugin_settings
from shuffletruffle.plugins import import_plugin
from shuffletruffle.workspace import run_git
from tests.support import (
    NEEDS_HISTORY,
    RELEASES,
    ROOT,
    append_text,
    create_noise_images,
    create_synthetic_predictions,
    read_tree,
    replace_text,
)

LIBRARY = "src/shuffletruffle"


@pytest.fixture
def project(tmp_path, monkeypatch):
    """As release 0.2.0 laid it out."""
    init_project(tmp_path)
    for path in [*tmp_path.glob("stages/*"), tmp_path / "shuffletruffle.lock", tmp_path / "plugins/README.md"]:
        path.unlink()
    for name, content in read_release(ROOT / "releases/0.2.0.tar.xz").items():
        write_text(tmp_path / name, content.decode())
    monkeypatch.chdir(tmp_path)
    return tmp_path


@NEEDS_HISTORY
@pytest.mark.parametrize("version", RELEASES)
def test_release_archive_equals_its_commit(version):
    archive = run_git(ROOT, "archive", RELEASES[version], "dvc.yaml", "stages", "src/shuffletruffle")
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        expected = {member.name: tar.extractfile(member).read() for member in tar if member.isfile()}
    assert read_release(ROOT / f"releases/{version}.tar.xz") == expected


def test_unmodified_project_becomes_equal_to_a_new_one(project, tmp_path_factory):
    upgrade_project()
    init_project(new_project := tmp_path_factory.mktemp("new"))
    files = {name: content for name, content in read_tree(project).items() if not name.startswith((".before", ".dvc/"))}
    assert files == {name: content for name, content in read_tree(new_project).items() if not name.startswith(".dvc/")}
    assert not (project / "src").exists()


def test_second_upgrade_changes_nothing(project, capsys):
    upgrade_project()
    upgrade_project()
    assert capsys.readouterr().out.endswith("There is nothing to upgrade.\n")


def test_modules_beside_the_library_copy_are_preserved(project):
    write_text(project / "src/mine.py", "VALUE = 1\n")
    upgrade_project()
    assert read_tree(project / "src") == {"mine.py": b"VALUE = 1\n"}


def test_added_dependency_in_dvc_yaml_is_preserved(project):
    replace_text(project / "dvc.yaml", '${item}.json", data/split]', '${item}.json", data/split, weights]')
    upgrade_project()
    assert read_yaml(project / "dvc.yaml")["stages"]["train"]["do"]["deps"][-2:] == ["plugins", "weights"]


def test_added_perturbations_become_a_plugin(project):
    file = project / LIBRARY / "analysis/conditions.py"
    function = "def invert(image: Pixels, _: Generator) -> Pixels:\n    return np.invert(image)  # Mine.\n"
    entries = [
        'Kind("invert", "invert", "inverted", invert),',
        'Kind("tiles{patch}", "tiles8", words="shuffled", edit=shuffle),',
        'Kind("erase{patch}", "erase8", "erased", lambda patches, draw: drop(patches, draw, 100)),',
    ]
    replace_text(file, "class Kind(", f"{function}\n\nclass Kind(")
    replace_text(file, "blur),\n", f"blur),\n{''.join(entries)}\n")
    upgrade_project()
    images = create_noise_images(2).data
    assert np.array_equal(shuffletruffle.shuffle(images, "invert"), 255 - images)
    assert (shuffletruffle.shuffle(images, "erase8") == 128).all()
    assert Perturbation.parse("tiles8").is_shuffle
    assert function in (project / "plugins/perturbations.py").read_text()


def test_added_metrics_become_a_plugin(project):
    file = project / LIBRARY / "analysis/metrics.py"
    replace_text(file, "    **ACCURACY_METRICS,\n", '    **ACCURACY_METRICS,\n    "one": lambda a: 1,\n')
    replace_text(file, '    "low":', '    "error_rate": lambda a: percent(~a.correct),\n    "low":')
    upgrade_project()
    metrics = compute_metrics(create_synthetic_predictions(0, 0.8))["clean"]
    assert (metrics["one"], metrics["error_rate"]) == (1, pytest.approx(100 - metrics["accuracy"]))


def test_added_stage_settings_become_a_plugin(project):
    file = project / LIBRARY / "pipeline/study_plans.py"
    replace_text(file, '        "split_and_norm"', '        "first": {"sizes": sizes},\n        "split_and_norm"')
    replace_text(
        file, '        "report":', '        "second": plan("second", {"seed": study.seed}),\n        "report":'
    )
    upgrade_project()
    assert load_plugin_settings(PipelineConfig.read()) == {"first": {"sizes": [16, 8]}, "second": {"seed": 0}}


def test_added_modules_and_data_files_move_together(project):
    write_text(project / LIBRARY / "models/scale.py", "from .layers import halved\nSCALE = halved(8, 1)\n")
    write_text(project / LIBRARY / "models/kinds/mine.py", "from ..scale import SCALE\nfrom .. import scale\n")
    write_text(project / LIBRARY / "models/kinds/mine.json", "{}")
    upgrade_project()
    plugin = import_plugin("kinds.mine")
    assert (plugin.SCALE, plugin.scale.SCALE) == (4, 4)
    assert (project / "plugins/kinds/mine.json").read_text() == "{}"


@pytest.mark.parametrize("name", ["compact_transformer", "conv", "conv_patches", "dense_patches", "mixer", "vit"])
def test_edited_built_in_kind_becomes_a_plugin_that_gives_the_stored_logits(project, name):
    directory = ROOT / "tests/formats/1" / name
    kind = json.loads((directory / "model.json").read_text())["blueprint"]["network"]["kind"]
    images = create_noise_images(2, size=shuffletruffle.load(directory).image_size).data
    expected = shuffletruffle.load(directory)(images)
    append_text(project / LIBRARY / f"models/kinds/{kind}.py", "EDITED = True\n")
    upgrade_project()
    model = shuffletruffle.load(directory)
    assert type(model.blueprint.network).__module__ == f"plugins.kinds.{kind}"
    assert model(images).equal(expected)


def test_overridden_method_gets_its_current_name(project):
    source = "from .dense import Dense\nclass Mine(Dense):\n    def adapt(self, inputs):\n        return 'mine'\n"
    write_text(project / LIBRARY / "models/kinds/mine.py", source)
    upgrade_project()
    assert import_plugin("kinds.mine").Mine(kind="mine", widths=[1], dropouts=[0]).adapt_inputs(None) == "mine"


def test_attribute_of_a_torch_module_keeps_its_name(project):
    source = "import torch\nclass Net(torch.nn.Module):\n    def forward(self, x):\n        return self.tail(x)\n"
    write_text(project / LIBRARY / "models/kinds/mine.py", source)
    upgrade_project()
    assert (project / "plugins/kinds/mine.py").read_text() == source


def test_source_of_the_users_files_still_reads_them(project):
    source = "from ..source import Source\nclass Mine(Source):\n    reads_folder = True\n"
    write_text(project / LIBRARY / "data/sources/mine.py", source)
    upgrade_project()
    assert import_plugin("sources.mine").Mine.reads_user_data


@pytest.mark.parametrize(("encoding", "header"), [("utf-8-sig", ""), ("latin-1", "# coding: latin-1\r\n")])
def test_addition_in_any_encoding_of_python_is_moved(project, encoding, header):
    source = f"{header}from ..layers import halved\r\nVALUE = halved(8, 1), 'é'\r\n"
    (project / LIBRARY / "models/kinds/mine.py").write_bytes(source.encode(encoding))
    upgrade_project()
    assert import_plugin("kinds.mine").VALUE == (4, "é")


def test_data_file_of_a_metric_stays_beside_it(project):
    write_text(project / LIBRARY / "analysis/cost.txt", "3")
    source = (
        'from pathlib import Path\nMETRICS["cost"] = lambda a: int(Path(__file__).with_name("cost.txt").read_text())\n'
    )
    append_text(project / LIBRARY / "analysis/metrics.py", source)
    upgrade_project()
    assert compute_metrics(create_synthetic_predictions(0, 0.8))["clean"]["cost"] == 3


CONFLICTS = {
    "library_dependency": ("dvc.yaml", "\nplots:", f"  mine: {{cmd: 'true', deps: [{LIBRARY}]}}\nplots:", "is deleted"),
    "edited_library": (f"{LIBRARY}/training/loop.py", "import math", "import math, os", "cannot be moved"),
    "edited_entry": (f"{LIBRARY}/analysis/metrics.py", "len(a.predicted)", "0", "cannot be moved"),
    "edited_definition": (f"{LIBRARY}/analysis/conditions.py", "= 128", "= 0", "cannot be moved"),
    "edited_stage": ("stages/pca.py", "    images: int,", "    images: float,", "conflict"),
    "missing_import": (f"{LIBRARY}/models/kinds/vit.py", "import Count", "import Count, under", "params.base.under"),
}


@pytest.mark.parametrize(("path", "old", "new", "message"), CONFLICTS.values(), ids=CONFLICTS)
def test_conflict_changes_nothing(project, path, old, new, message):
    replace_text(project / path, old, new)
    before = read_tree(project)
    with pytest.raises(UserError, match=f"(?s){message}.*--force"):
        upgrade_project()
    assert read_tree(project) == before


def test_existing_plugin_is_not_replaced(project):
    write_text(project / LIBRARY / "models/kinds/mine.py", "FIRST = 1\n")
    write_text(project / "plugins/kinds/mine.py", "SECOND = 2\n")
    with pytest.raises(UserError, match=r"plugins/kinds/mine\.py exists"):
        upgrade_project()


def test_force_keeps_a_conflicting_file_in_the_backup(project):
    append_text(project / LIBRARY / "source_code.py", "EDITED = True\n")
    upgrade_project(force=True)
    (backup,) = project.glob(f".before-upgrade/*/{LIBRARY}/source_code.py")
    assert "EDITED" in backup.read_text()
    assert not (project / LIBRARY).exists()
