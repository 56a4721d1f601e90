"""Labels from directory names, and from tables as spreadsheets save them."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.data import create_image, read_json, read_shards

from vea_dist import InputError
from vea_dist.data import labels
from vea_dist.data.class_index import ClassIndex
from vea_dist.storage import filesystem

NAMES = ["a.1.png", "sub/Bé.JPG"]


def write_file(name, content):
    filesystem.write_atomic(
        f"memory://{name}", content if isinstance(content, bytes) else content.encode()
    )
    return f"memory://{name}"


def read_classes(content):
    return ClassIndex(content and write_file("classes.txt", content))


def read_labels(content, names=NAMES, classes=None, **options):
    location = write_file("labels.csv", content)
    return labels.read_csv_labels(names, location, read_classes(classes), **options)


def read_true_labels(content, names=NAMES, classes=None):
    return [label.true for label in read_labels(content, names, classes)]


def read_column(cells, classes, header="label"):
    names = [f"{index}.png" for index in range(len(cells))]
    rows = "".join(f'{name},"{cell}"\n' for name, cell in zip(names, cells, strict=True))
    return read_true_labels(f"filename,{header}\n{rows}", names, classes)


@pytest.mark.parametrize(
    "content",
    [
        "filename,label\na.1.png,0\nsub/Bé.JPG,7\n",
        "\ufefffilename,label\r\na.1.png,0\r\nsub/Bé.JPG,7",
        "filename,label\ra.1.png,0\rsub/Bé.JPG,7",
        "sep=;\nFILENAME;Label\na.1;0\nBé;7\n",
        "label\tFile Name\n0\ta.1.png\n7\tsub\\Bé.JPG\n",
        "My labels, final,\n\n,,\nfilename,label,\n\na.1.png,0,\n,,\nbé.jpg,7,\n\n",
        '"filename", "label"\n" a.1.png ", "0"\n"Be\u0301.JPG", " 7"\n',
        "filename;label\na.1.png;0,0\n./sub/Bé.JPG;7.00\n",
        ",filename,label\n0,/data/a.1.png,0\n1,/data/sub/Bé.JPG,7\n",
        "a.1.png,0\nsub/Bé.JPG,7\n",
        "Bild;Klasse\na.1.png;0\nsub/Bé.JPG;7\n",
        "filename,label\na.1.png,0\nfilename,label\nBé,7\n",
        "filename,label\na.1.png,n01440764\nBé,N01514668\n",
        "ImageId,TrueLabel,TargetClass\na.1,1,5\nBé,8,6\n",
        "Image Id,True Label,Original Landing URL\na.1,1,x\nBé,8,y\n",
        "image_id,true_label\na.1,0.0\nBé,7.000e+00\n",
        "a.1.png 0\nsub/Bé.JPG  7 \r\n",
        "filename label\na.1.png 0\nBé 7\n",
        "ImageId,PredictionString\na.1,n01440764 1 2 3 4 \nBé,n01514668 1 2 3 4 n01514668 5 6 7 8",
        b"filename,label,author\na.1,0,Ren\xe9\nB\xc3\xa9,7,\n",
        "imageid;TRUELABEL\na.1;1\nBé;8\n",
    ],
)
def test_every_csv_dialect_gives_the_same_labels(content):
    assert read_true_labels(content) == [0, 7]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("filename,label\na.1.png,0\n", "no row for sub/Bé.JPG"),
        ("filename,label\na.1.png,0\nB,7\n", "rows for B match no image"),
        ("filename,label\na.1.png,0\nBé,7\na.1,3\n", "Line 4 .* repeats a.1 with another label"),
        ("filename,label\na.1.png,\nBé,7\n", "Line 2 .* has no label"),
        ("filename,label\na.1.png,cat\nBé,7\n", "need a class list"),
        ("filename;label\na.1.png;1.000\nBé;7\n", "not a whole number"),
        ("filename,label\na.1.png,1,5\nBé,7\n", "more cells than the header"),
        ("filename,label,label\na.1.png,1,5\nBé,7,7\n", "two columns named label"),
        ("filename,label\na.1.png,-1\nBé,7\n", "out of range"),
        ("image_id,true_label\na.1,1\nBé,8\n", "count from 0 or from 1"),
        ("filename,label\na.1,0\nBé,2.8E+02\n", "not a whole number"),
        ("ImageId,TrueLabel\na.1,0\nBé,7\n", "counts from 1 to 1000"),
        ("ImageId,TrueLabel\na.1,1001\nBé,7\n", "counts from 1 to 1000"),
        ("x,y,z\na.1.png,0,1\nBé,7,1\n", "header such as filename,label"),
        ("", "header such as filename,label"),
        ("filename,label\na.1.png,0\nBé,7\n".encode("utf-16"), "UTF-16.*UTF-8"),
        ("ImageId,PredictionString\na.1,n01440764 1 2 3 4 n01514668 1 2 3 4", "several classes"),
        ("a.1.png 0 3\nBé 7 4\n", "header such as filename,label"),
        ("filename,label\na.1.png,0\nBé,7\n".encode("cp1252"), "UTF-8"),
    ],
)
def test_an_invalid_table_is_rejected_with_its_cause(content, message):
    with pytest.raises(InputError, match=message):
        read_true_labels(content)


def test_unmatched_and_repeated_rows_are_reported(caplog):
    assert read_true_labels("filename,label\na.1,0\nBé,7\ngone.png,2\na.1,0\n") == [0, 7]
    assert "1 rows match no image: gone.png" in caplog.text
    assert "1 rows are repeated: a.1" in caplog.text


def test_a_name_in_two_directories_needs_its_directory():
    names = ["x/a.png", "y/a.png"]
    assert read_true_labels("file,label\ny/a,1\nx/a.png,2\n", names) == [2, 1]
    with pytest.raises(InputError, match=r"could be any of x/a.png, y/a.png"):
        read_true_labels("file,label\na.png,1\n", names)


@given(
    st.lists(
        st.sampled_from(
            [
                "filename",
                "label",
                "a.1.png",
                "Bé",
                "3",
                "-",
                ",",
                ";",
                '"',
                "\n",
                "\r",
                "\0",
                "\t",
                " ",
            ]
        )
    )
)
def test_any_table_is_read_or_rejected(tokens):
    try:
        found = read_true_labels("filename,label\n" * (len(tokens) % 2) + "".join(tokens))
    except InputError:
        return
    assert all(set(str(label)) == {"3"} for label in found)


def test_space_separated_names_may_contain_spaces_and_commas():
    names = ["my cat 2.png", "a,b.png", "a.png"]
    assert read_true_labels("a,b.png 4\nmy cat 2.png 3\na.png 5\n", names) == [3, 4, 5]


@pytest.mark.parametrize(
    ("classes", "cells", "expected"),
    [
        ("1\n2\n3\n", ["0", "1", "2"], [0, 1, 2]),
        ("1\n2\n3\n", ["3", "1.0", "2"], [2, 0, 1]),
        ("0\n1\n2\n", ["2", "1"], [2, 1]),
        ("010\n020\n", ["20", "010"], [1, 0]),
        ("7\n0\nother\n", ["0", "other"], [1, 2]),
        ("\ncat\ndog\n\n", ["Dog", "0"], [1, 0]),
        ('"cat",,\n"sea, lion",,\n,,\n', ["sea, lion", "cat"], [1, 0]),
        ("index,name\n1,cat\n\n0,dog\n", ["cat", "dog", "1"], [1, 0, 1]),
        ("1 cat\n2 dog\n3 sea lion\n", ["3", "1"], [2, 0]),
        ("1 cat\n2 dog\n3 sea lion\n", ["sea lion"], [2]),
        ("30 km\n50 km\n", ["50 km"], [1]),
        ("n00000009 tench, Tinca\nn00000001 hen\n", ["n00000001", "tench", "hen"], [1, 0, 1]),
        ("crane\nhen\ncrane\nCardigan\ncardigan", ["hen", "2", "cardigan"], [1, 2, 4]),
    ],
)
def test_a_label_column_has_one_interpretation(classes, cells, expected):
    assert read_column(cells, classes) == expected


@pytest.mark.parametrize(
    ("classes", "cells", "message"),
    [
        ("1\n2\n3\n", ["1", "2"], "class_name.*class_index"),
        ("1\n2\n3\n", ["0", "3"], "mixes class names .* and class indices"),
        ("1\n2\n3\n", ["0", "1", "9"], "Line 4 .* out of range"),
        ("crane\nhen\ncrane\n", ["crane"], "'crane' .* indices 0, 2"),
        ("cat\n\ndog\n", ["dog"], "Line 2 .* is blank"),
        ("Class name\ncat\ndog\n", ["dog"], "Line 1 .* header"),
        ("# my pets\ncat\ndog\n", ["dog"], "Line 1 .* header"),
        ("cat\ndog\n".encode("utf-16"), ["1"], "UTF-16"),
        ("café\ndog\n".encode("cp1252"), ["café"], "UTF-8"),
    ],
)
def test_an_ambiguous_class_list_or_column_is_rejected(classes, cells, message):
    with pytest.raises(InputError, match=message):
        read_column(cells, classes)


def test_the_header_or_the_target_column_resolves_numeric_class_names():
    assert read_column(["1", "2"], "1\n2\n3\n", "class_name") == [0, 1]
    assert read_column(["1", "2"], "1\n2\n3\n", "class_index") == [1, 2]
    table = "filename,label,target\na.1,1,0\nBé,2,1\n"
    assert read_labels(table, classes="1\n2\n3\n") == [(1, 0), (2, 1)]


def test_unlisted_images_are_skipped_on_request():
    assert read_labels("filename,label\nBé,7\n", skip_unlisted=True) == [None, (7, None)]
    with pytest.raises(InputError, match=r"rows for other\.png match no image"):
        read_labels("filename,label\nother.png,7\n", skip_unlisted=True)
    with pytest.raises(InputError, match="UTF-8"):
        read_labels("filename,label\na.1,0\nBé,7\n".encode("cp1252"), skip_unlisted=True)


def test_decomposed_accents_in_a_directory_name_match_the_class_list():
    classes = read_classes("thé\ncafé\n")
    assert labels.read_directory_labels(["cafe\u0301/a.png"], "/data", classes) == [(1, None)]


def test_sorted_classes_are_numbered_as_image_folder_numbers_them():
    classes = ClassIndex.from_names(["b", "10", "B", "empty", "9"])
    found = labels.read_directory_labels(
        ["b/9/x.png", "B/x.png", "9/x.png", "10/x.png"], "/b", classes
    )
    assert [label.true for label in found] == [3, 2, 1, 0]
    assert len(classes.indices) == 5
    with pytest.raises(InputError, match=r"no class directory: x\.png"):
        labels.read_directory_labels(["x.png"], "/b", classes)


def create_directories(*names):
    for index, name in enumerate(names):
        Path("in", name).mkdir(parents=True, exist_ok=True)
        create_image(0).save(Path("in", name, f"{index}.png"))
    return "in"


def read_shard_labels(directory):
    return [sample["label"] for _, sample in sorted(read_shards(directory).items())]


def test_a_few_synset_directories_get_their_imagenet_indices(vea):
    vea(
        "prepare",
        source=create_directories("n04254680", "n01443537", "val/n02096051/images"),
        out="out",
    )
    assert read_shard_labels("out") == [805, 1, 191]


def test_other_directories_need_a_class_list(vea):
    source = create_directories("Cat", "dog")
    assert "need a class list" in vea.run_expecting_error("prepare", source=source, out="out")
    Path("classes.txt").write_bytes(b"\xef\xbb\xbfdog\r\nbird\r\ncat\r\n")
    vea("prepare", source=source, classes="classes.txt", out="out")
    assert read_shard_labels("out") == [2, 0]
    assert "Did you mean 'dog'" in vea.run_expecting_error(
        "prepare", source=create_directories("dogs"), classes="classes.txt", out="new"
    )


def test_an_image_beside_the_class_directories_is_rejected(vea):
    assert "no class directory: 1.png" in vea.run_expecting_error(
        "prepare", source=create_directories("n01443537", "."), out="out"
    )


def test_an_unused_csv_in_the_source_is_named_in_an_error(vea, image_directory):
    assert "contains labels.csv" in vea.run_expecting_error(
        "prepare", source=image_directory, out="out"
    )


def test_unlabelled_images_give_model_labelled_results(vea, image_directory):
    vea("prepare", source=image_directory, labels="none", out="clean", size=32)
    assert set(read_shard_labels("clean")) == {None}
    vea("attack", data="clean", surrogates="bright", method="ens", steps=1, out="adversarial")
    assert read_shard_labels("adversarial") == [index % 10 for index in range(13)]
    assert "model-labelled" in vea("evaluate", data="adversarial", targets="bright", out="r.json")
    assert (
        read_json("r.json")["labels"]
        == read_json("adversarial/manifest.json")["labels"]
        == "model-labelled"
    )
