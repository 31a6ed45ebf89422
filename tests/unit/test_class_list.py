"""Class lists give the same ids in every common spelling, and ambiguous ones are rejected."""

import pytest

from segwright.common.errors import UserError
from segwright.data.io.class_list import find_class_file, read_class_list, read_class_names
from segwright.data.smnet import classes as smnet_classes


def write_class_file(directory, text, encoding="utf-8", name="classes.txt"):
    (directory / name).write_bytes(text.encode(encoding))
    return directory / name


@pytest.mark.parametrize(
    "text",
    [
        "void\ntraffic light\ncafé",
        "\ufeffvoid \r\ntraffic light\r\ncafé\r\n\r\n",
        "void\r\r\ntraffic light\r\r\ncafé\r\r\n",
        "# my classes\nvoid  # unlabeled\n\n# objects\ntraffic light\ncafé\n",
        'Class name\n"void";;\n"traffic light";;\n"café";;\n;;\n',
        "__ignore__\nvoid\ntraffic light\ncafé\n",
        "void, traffic light, café\n",
        "0 void\n\n2 café\n1 traffic light\n",
        "My classes\n0: void\n1: 'traffic light'\n2: café\n",
        "id name\n0 void\n1 traffic light\n2 café\n",
        "café,2\nvoid,0\ntraffic light,1\n",
        "name;id;note\ncafé;2;\nvoid;0;x\ntraffic light;1\n",
        "label,class\n2,café\n0,void\n1,traffic light\n",
        "class,label\n2,café\n0,void\n1,traffic light\n",
        "\tname\n0\tvoid\n1\ttraffic light\n2\tcafé\n",
        "name,r,g,b\nvoid,0,0,0\ntraffic light,9,9,9\ncafé,1,2,3\n",
    ],
)
def test_spellings_give_the_same_ids(tmp_path, text):
    assert read_class_names(write_class_file(tmp_path, text)) == ("void", "traffic light", "café")


@pytest.mark.parametrize(
    "names", [("zone 1", "zone 2"), ("0", "1", "2"), ("void", "2 wheeler", "3 wheeler"), ("void", "Chair, soft", "C#")]
)
def test_numbers_and_punctuation_stay_in_names(tmp_path, names):
    assert read_class_names(write_class_file(tmp_path, "\n".join(names))) == names


def test_table_keeps_ids_and_other_columns(tmp_path):
    entries = read_class_list(write_class_file(tmp_path, 'Class ID,Name,Color\n255,void,#000000\n7,"a, b",#ff0000\n'))
    actual = [(entry.class_id, entry.name, entry.fields["color"]) for entry in entries]
    assert actual == [(7, "a, b", "#ff0000"), (255, "void", "#000000")]


@pytest.mark.parametrize(
    ("text", "encoding", "message"),
    [
        ("void\nbox\n\ndot\n", "utf-8", "line 3 is blank"),
        ("1 box\n2 dot\n", "utf-8", "expected the id 0, got 1 for box"),
        ("0 void\n1 box\n1 dot\n", "utf-8", "id 1 is given to both box and dot"),
        ("id,name\n", "utf-8", "a header and no class"),
        ("0 void\nbox\n2 dot\n", "utf-8", "line 2 .* has no id"),
        ("id,name\n0,void\nx,box\n", "utf-8", "line 3 does not match the header"),
        ("void\ncafé\n", "cp1252", "not UTF-8"),
        ("void\nbox\n", "utf-16", "not UTF-8"),
        ("void\nbox\n", "utf-16-le", "not UTF-8"),
    ],
)
def test_ambiguous_list_is_rejected(tmp_path, text, encoding, message):
    with pytest.raises(UserError, match=rf"classes\.txt: .*{message}"):
        read_class_names(write_class_file(tmp_path, text, encoding))


def test_file_name_has_any_letter_case(tmp_path):
    assert find_class_file(tmp_path) is None
    write_class_file(tmp_path, "# rooms\nvoid\nbed\n", name="Classes.TXT")
    assert smnet_classes.read_class_names(tmp_path) == ["void", "bed"]
