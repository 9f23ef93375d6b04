import pytest

from shuffletruffle.errors import UserError
from tests.directories import open_directory, read_dataset, read_labels, write_images

TABLE = "image,label\n01.png,crème\n02.png,steak\n03.png,crème\n"
AMBIGUOUS_TABLE = "a,b,dish,place,fold\n01.png,02.png,x,p,train\n02.png,03.png,y,q,test\n03.png,01.png,z,r,test"
LABELS = {"train": ["crème", "steak", "crème"]}


@pytest.fixture
def root(tmp_path):
    return write_images(tmp_path, "images/01.png", "images/02.png", "images/03.png")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(("delimiter", "newline"), [(",", "\n"), (";", "\r\n"), ("\t", "\r")])
def test_encoding_delimiter_and_newline_are_detected(root, encoding, delimiter, newline):
    (root / "labels.csv").write_text(TABLE.replace(",", delimiter), encoding, newline=newline)
    assert read_labels(root) == LABELS


@pytest.mark.parametrize(
    "table",
    [
        TABLE.partition("\n")[2],
        f"sep=,\nMy images,\n\n{TABLE},\n",
        TABLE.replace("label", "dish"),
        TABLE.replace(".png", ""),
        TABLE.replace(".png", "").replace("0", ""),
        TABLE.replace(".png", ".PNG").replace("\n0", "\nC:\\Users\\me\\images\\0"),
        TABLE.replace("03.png,crème", ' "03.png", Cre\u0300me '),
        ",Class Name,File,class_id,size\n1,crème,03.png,0,5\n2,crème,01.png,0,6\n3,steak,02.png,1,7\n",
        ",file,crème,steak\n0,01.png,True,False\n1,02.png,False,True\n2,03.png,True,False\n",
        "01.png crème\n02.png steak\n03.png crème\n",
        "file,crème,steak\n01.png,1,0\n02.png,0,1\n03.png,1,0\n",
    ],
)
def test_header_and_columns_are_detected(root, table):
    (root / "labels.csv").write_text(table)
    assert read_labels(root) == LABELS


def test_kaggle_competition_layout_uses_only_the_training_labels(tmp_path):
    write_images(tmp_path, *(f"train_images/{n}.png" for n in range(4)), "test_images/0.png")
    (tmp_path / "train.csv").write_text("id,label\n0,a\n1,a\n2,b\n3,b\n")
    (tmp_path / "test.csv").write_text("id,width\n0,32\n")
    (tmp_path / "sample_submission.csv").write_text("id,label\n0,a\n")
    dataset = read_dataset(tmp_path)
    assert (dataset.classes, len(dataset.train), len(dataset.test)) == (["a", "b"], 2, 2)
    assert dataset.left_out[0] == "1 image: no class (test_images/0.png)"


def test_splits_come_from_a_split_column(root):
    (root / "all.csv").write_text("file,split,label\n01.png,Train,a\n02.png,valid,b\n03.png,test,c\n")
    assert read_labels(root) == {"train": ["a"], "validation": ["b"], "test": ["c"]}


def test_splits_come_from_the_table_names(root):
    for name, row in {"train": "01.png\ta", "val": "02.png\tb", "test": "03.png\tc"}.items():
        (root / f"{name}_labels.tsv").write_text(f"file\tlabel\n{row}\n")
    assert read_labels(root) == {"train": ["a"], "validation": ["b"], "test": ["c"]}


def test_rows_without_an_image_or_a_label_are_reported(root):
    (root / "labels.csv").write_text("image,label\n/home/me/09.png,a\n01.png,a\n02.png,N/A\n")
    assert read_labels(root) == {"train": ["a", None, None]}
    assert [exclusion.describe() for exclusion in open_directory(root).exclusions] == [
        "1 row: no such image, in labels.csv (line 2)"
    ]


def test_table_labels_the_images_outside_class_directories(tmp_path):
    write_images(tmp_path, "train/cat/1.png", "train/dog/2.png", "test/3.png")
    (tmp_path / "captions.csv").write_text("file,caption\n1.png,asleep\n2.png,asleep\n")
    (tmp_path / "labels.csv").write_text("file,label\n1.png,0\n2.png,1\n3.png,1\n")
    assert read_labels(tmp_path) == {"train": ["cat", "dog"], "test": ["dog"]}


def test_table_that_contradicts_a_class_directory_is_rejected(tmp_path):
    write_images(tmp_path, "train/cat/1.png", "train/dog/2.png", "test/3.png")
    (tmp_path / "labels.csv").write_text("file,label\n1.png,dog\n")
    with pytest.raises(UserError, match=r"line 2 .* its directory contradicts"):
        open_directory(tmp_path)


def test_notations_of_one_integer_are_one_class(root):
    (root / "labels.csv").write_text("image;label\n01.png;1\n02.png;1,0\n03.png;1.00E+00\n")
    assert read_labels(root) == {"train": ["1"] * 3}


def test_train_csv_does_not_override_the_split_directory(tmp_path):
    write_images(tmp_path, "train/01.png", "train/02.png", "val/03.png")
    (tmp_path / "train.csv").write_text(TABLE)
    assert read_labels(tmp_path) == {"train": ["crème", "steak"], "validation": ["crème"]}


def test_numbered_batches_are_not_classes(tmp_path):
    write_images(tmp_path, "part_1/01.png", "part_1/02.png", "part_2/03.png")
    (tmp_path / "labels.csv").write_text(TABLE.replace("label", "finding"))
    assert read_labels(tmp_path) == LABELS


def test_labels_option_resolves_a_conflict_between_table_and_directories(tmp_path):
    write_images(tmp_path, "may/01.png", "may/02.png", "june/03.png")
    (tmp_path / "labels.csv").write_text(TABLE)
    with pytest.raises(UserError, match="Pass `--labels"):
        open_directory(tmp_path)
    assert read_labels(tmp_path, labels="labels.csv") == {"train": ["crème", "crème", "steak"]}
    assert read_labels(tmp_path, labels="directories") == {"train": ["june", "may", "may"]}


@pytest.mark.parametrize(
    ("content", "encoding"),
    [
        ("image,x,y\n1.png,3,4\n2.png,5,4\n3.png,5,4", "utf-8"),
        ("image,breed\n1.png,manx\n2.png,bengal\n3.png,pug", "utf-8"),
        ("撮影者,備考\n寿司,天ぷら", "shift_jis"),
    ],
)
def test_table_without_class_labels_does_not_affect_class_directories(tmp_path, content, encoding):
    write_images(tmp_path, "cat/1.png", "cat/2.png", "dog/3.png")
    (tmp_path / "other.csv").write_text(content, encoding)
    assert read_labels(tmp_path) == {"train": ["cat", "cat", "dog"]}


@pytest.mark.parametrize("header", ["", "index", "Unnamed: 0"])
def test_pandas_row_index_is_neither_image_nor_label(tmp_path, header):
    write_images(tmp_path, *(f"{n}.png" for n in range(4)))
    (tmp_path / "a.csv").write_text(f"{header},image_id,label\n0,3,a\n1,2,b\n2,9,c\n")
    assert read_labels(tmp_path) == {"train": [None, None, "b", "a"]}
    (tmp_path / "a.csv").write_text(f"{header},image\n0,3.png\n1,2.png\n")
    assert read_labels(tmp_path) == {"train": [None] * 4}


def test_unrelated_table_does_not_relabel_class_directories(tmp_path):
    write_images(tmp_path, "class_0/01.png", "class_0/02.png", "class_1/03.png")
    (tmp_path / "metadata.csv").write_text("file,camera\n01.png,phone\n02.png,reflex\n03.png,phone\n")
    assert read_labels(tmp_path) == {"train": ["class_0", "class_0", "class_1"]}
    assert read_labels(tmp_path, label_column="camera") == {"train": ["phone", "reflex", "phone"]}


def test_thousands_separator_keeps_classes_distinct(root):
    (root / "labels.csv").write_text('file,label\n01.png,10\n02.png,"10,000"\n03.png,10.000\n')
    assert read_labels(root) == {"train": ["10", "10,000", "10.000"]}


@pytest.mark.parametrize(
    ("encoding", "names"),
    [("shift_jis", ["寿司", "天ぷら", "蕎麦"]), ("gbk", ["猫", "狗", "鸟"]), ("cp1251", ["кот", "пёс", "ёж"])],
)
def test_other_encodings_require_the_encoding_option(root, encoding, names):
    (root / "labels.csv").write_text("".join(f"0{n}.png,{name}\n" for n, name in enumerate(names, 1)), encoding)
    with pytest.raises(UserError, match="--encoding"):
        open_directory(root)
    assert read_labels(root, encoding=encoding) == {"train": names}


def test_columns_are_selected_by_header_or_position(root):
    (root / "all.csv").write_text(AMBIGUOUS_TABLE)
    assert read_labels(root, image_column="b", label_column=4) == {"test": ["r", "q"], "train": ["p"]}


def test_ambiguous_image_column_requires_the_option(root):
    (root / "all.csv").write_text(AMBIGUOUS_TABLE)
    with pytest.raises(UserError, match="--image-column"):
        open_directory(root)


def test_unknown_column_error_lists_the_columns(root):
    (root / "all.csv").write_text(AMBIGUOUS_TABLE)
    with pytest.raises(UserError, match=r"no column 'kind'.*dish, place"):
        open_directory(root, image_column="a", label_column="kind")


@pytest.mark.parametrize(
    ("header", "cells", "splits"),
    [
        ("is_valid", ("False", "True"), ("train", "validation")),
        ("is_valid", ("0.0", "1.0"), ("train", "validation")),
        ("is_training_image", ("1", "0"), ("train", "test")),
        ("split", ("0", "2"), ("0", "2")),
    ],
)
def test_flag_or_fold_column_gives_the_splits(root, header, cells, splits):
    first, second = cells
    (root / "labels.csv").write_text(f"name,label,{header}\n01.png,a,{first}\n02.png,b,{first}\n03.png,a,{second}")
    assert read_labels(root) == dict(zip(splits, [["a", "b"], ["a"]], strict=True))


def test_workbook_is_rejected(root):
    (root / "labels.xlsx").write_bytes(b"PK\3\4")
    with pytest.raises(UserError, match="Save it as CSV"):
        open_directory(root, labels="labels.xlsx")


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (f"{TABLE}01.png,steak\n", r"'crème' in .*line 2, and 'steak' in .*line 5"),
        ("file,dish,place\n01.png,a,x\n02.png,a,y\n03.png,b,y\n", "candidates: dish, place.*--label-column"),
        ("file,taken,weight\n01.png,May,1.5\n02.png,June,2.5\n", "candidates: taken, weight"),
        ("file,a,b\n01.png,1,1\n", "line 2 marks a and b"),
        ("file,label,split\n01.png,a,train\n02.png,b,tset\n", "line 3: 'tset' is not train"),
        (TABLE.replace("steak", '"steak'), "never closed"),
        ("file,label\nsame_stem,a\n", "'same_stem' could be"),
    ],
)
def test_ambiguous_table_is_rejected(root, table, message):
    write_images(root, "images/same_stem.png", "images/same_stem.jpg")
    (root / "labels.csv").write_text(table)
    with pytest.raises(UserError, match=message):
        open_directory(root)
