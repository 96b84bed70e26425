import pytest

CAT = ("cat", 11, 21, 50, 60)
EXPECTED = ("cat", 10, 20, 50, 60)
BOX = "<bndbox><xmin>11</xmin><ymin>21</ymin><xmax>50</xmax><ymax>60</ymax></bndbox>"


@pytest.mark.parametrize(
    ("xml", "expected"),
    [
        (("cat", 1, 1, 10, 10), ("cat", 0, 0, 10, 10)),
        (("cat", 11.5, "21,25", " 50.0\n", "6e1"), ("cat", 10.5, 20.25, 50, 60)),
        (
            "<object><bndbox><ymax>60</ymax><xmax>50</xmax><ymin>21</ymin><xmin>11</xmin></bndbox>"
            "<name>cat</name></object>",
            EXPECTED,
        ),
        (
            f"<object><part><name>head</name>{BOX.replace('50', '30')}</part><name>cat</name>{BOX}</object>",
            EXPECTED,
        ),
        (f"<Object><NAME>cat</NAME>{BOX.upper()}</Object>", EXPECTED),
        (f"<!-- checked --><object xmlns='urn:x'><name><![CDATA[cat]]></name>{BOX}</object>", EXPECTED),
        ((" R&amp;D / 猫  toy ", *CAT[1:]), ("R&D / 猫 toy", *EXPECTED[1:])),
    ],
    ids=["from one", "fractions", "tag order", "part", "letter case", "markup", "odd name"],
)
def test_read_voc_parses_object_variants(builder, xml, expected):
    builder.write_images("a.jpg")
    builder.write_voc("a.xml", xml)
    assert builder.load_boxes() == {"a.jpg": [expected]}
    assert builder.load_problems() == []


def test_read_voc_difficult_defaults_to_false(builder):
    builder.write_images("a.jpg")
    flags = [
        "",
        "<difficult/>",
        *(f"<difficult>{flag}</difficult>" for flag in ("0", "Unspecified", "1", "True")),
    ]
    builder.write_voc(
        "a.xml", *(f"<object><name>cat{i}</name>{flag}{BOX}</object>" for i, flag in enumerate(flags))
    )
    assert [item.difficult for item in builder.load().samples[0].objects] == [False] * 4 + [True] * 2


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "iso-8859-1"])
def test_read_voc_uses_the_declared_encoding(builder, encoding):
    builder.write_images("a.jpg")
    xml = f"<?xml version='1.0' encoding='{encoding}'?><annotation><object><name>café</name>{BOX}</object>"
    builder.write("a.xml", f"{xml}</annotation>".encode(encoding))
    assert builder.load().classes == ("café",)


@pytest.mark.parametrize(
    "head",
    [
        r"<filename>IMG_7.JPG</filename><path>C:\Users\jo\IMG_7.JPG</path>",
        "<filename>/Users/jo/a.png</filename>",
        "<filename>b.jpg</filename>",
    ],
)
def test_read_voc_ignores_a_stale_filename_or_path(builder, head):
    builder.write_images("a.jpg", "b.jpg")
    builder.write_voc("a.xml", CAT, head=head)
    assert builder.load_boxes() == {"a.jpg": [EXPECTED]}


def test_read_voc_falls_back_to_the_filename_tag(builder):
    builder.write_images("Größe.JPG")
    builder.write_voc("0001.XML", CAT, head=r"<filename>D:\größe.jpg</filename>")
    assert builder.load_boxes() == {"Größe.JPG": [EXPECTED]}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "not valid XML"),
        ("<!-- <!DOCTYPE --><annotation>", "not valid XML"),
        ("<annotation><object>", "not valid XML"),
        ("<annotations><image/></annotations>", "its root is <annotations>"),
        ("<annotation><object><name>cat</name></object></annotation>", "no <bndbox>"),
        (f"<annotation><object>{BOX}</object></annotation>", "no name"),
        (f"<annotation><object><name>cat</name>{BOX.replace('50', 'nan')}</object></annotation>", "'nan'"),
    ],
)
def test_read_voc_reports_an_unreadable_file_and_skips_its_image(builder, content, cause):
    builder.write_images("a.jpg", "b.jpg")
    builder.write_voc("a.xml", CAT)
    builder.write("b.xml", content)
    assert builder.load_boxes() == {"a.jpg": [EXPECTED]}
    [problem] = builder.load().problems
    assert problem.file == "b.xml" and cause in problem.detail


@pytest.mark.parametrize("name", ["", "VOC2007", "VOC2007/Annotations", "VOC2007/Annotations/a.xml"])
def test_read_voc_devkit_layout_ignores_other_lists_and_masks(builder, name):
    for stem in "abc":
        builder.write_images(f"VOC2007/JPEGImages/{stem}.jpg", f"VOC2007/SegmentationClass/{stem}.png")
        builder.write_voc(f"VOC2007/Annotations/{stem}.xml", CAT)
    lists = {
        "Main/train": "a",
        "Main/val": "b",
        "Main/trainval": "a\nb",
        "Main/test": "c",
        "Main/cat_train": "a  1\nc -1",
        "Layout/train": "b 1",
        "Segmentation/val": "a",
    }
    for file, rows in lists.items():
        builder.write(f"VOC2007/ImageSets/{file}.txt", rows)
    assert list(builder.load_splits(name).values()) == ["train trainval", "trainval val", "test"]
    assert builder.load_problems(name) == []


@pytest.mark.parametrize(
    "rows",
    [
        "\ufeffmy cat\r\n\r\nb \r\n",
        '# images\n"My Cat.JPG"\nB.jpg',
        "C:\\data\\JPEGImages\\my cat.jpg\nJPEGImages/b.jpg Annotations/b.xml",
    ],
)
def test_apply_split_lists_accepts_row_variants(builder, rows):
    for stem in ("my cat", "b"):
        builder.write_images(f"JPEGImages/{stem}.jpg")
        builder.write_voc(f"Annotations/{stem}.xml", CAT)
    builder.write("ImageSets/Main/Train.TXT", rows)
    assert list(builder.load_splits().values()) == ["train", "train"]
    assert builder.load_problems() == []


def test_apply_split_lists_reports_unmatched_rows_and_images(builder):
    for stem in "ab":
        builder.write_images(f"{stem}.jpg")
        builder.write_voc(f"{stem}.xml", CAT)
    builder.write("train.txt", "a\ngone")
    assert builder.load().problems == (
        ("Listed in a split but has no label file", "train.txt", "gone"),
        ("Labeled image in no split", "b.jpg", ""),
    )


def test_read_voc_cvat_layout(builder):
    attributes = "<attributes><attribute><name>rotation</name><value>0.0</value></attribute></attributes>"
    for video in ("one", "two"):
        builder.write_images(f"JPEGImages/{video}/frame_0.PNG")
        builder.write_voc(
            f"Annotations/{video}/frame_0.xml",
            f"<object>{attributes}<name>{video}</name>{BOX}</object>",
            head=f"<filename>{video}/frame_0.PNG</filename>",
        )
    builder.write("labelmap.txt", "# label:color_rgb:parts:actions\nbackground:0,0,0::\none:1,2,3::\n")
    builder.write("ImageSets/Main/default.txt", "one/frame_0\ntwo/frame_0\n")
    assert builder.load_boxes() == {
        f"JPEGImages/{video}/frame_0.PNG": [(video, *EXPECTED[1:])] for video in ("one", "two")
    }
    assert builder.load_problems() == []


@pytest.mark.parametrize(
    ("prolog", "encoding"),
    [
        ("<!DOCTYPE annotation>", "utf-8"),
        ("<!-- <!DOCTYPE a [ -->", "utf-8"),
        ("<!-- <!DOCTYPE -->", "utf-16"),
    ],
)
def test_read_voc_accepts_a_prolog_without_declarations(builder, prolog, encoding):
    builder.write_images("a.jpg")
    xml = f"{prolog}<annotation><object><name>cat</name>{BOX}</object></annotation>"
    builder.write("a.xml", xml.encode(encoding))
    assert builder.load_boxes() == {"a.jpg": [EXPECTED]}
