import csv
import io
import json

import pytest

HEADER = "filename,class,xmin,ymin,xmax,ymax\n"
EXPECTED = ("cat", 10, 20, 50.5, 60)


@pytest.fixture
def builder(builder):
    builder.write_images("a.jpg")
    return builder


def make_via_csv(shape, attributes):
    text = io.StringIO()
    text.write("filename,file_size,file_attributes,region_count,region_id,")
    text.write("region_shape_attributes,region_attributes\n")
    csv.writer(text).writerow(["a.jpg", 9, "{}", 1, 0, json.dumps(shape), json.dumps(attributes)])
    return text.getvalue()


RECTANGLE = {"name": "rect", "x": 10, "y": 20, "width": 40.5, "height": 40}
TABLES = {
    "tensorflow": "filename,width,height,class,xmin,ymin,xmax,ymax\na.jpg,100,80,cat,11,21,50.5,60",
    "makesense": "label_name,bbox_x,bbox_y,bbox_width,bbox_height,image_name,image_width,image_height\n"
    "cat,10,20,40.5,40,a.jpg,100,80",
    "vott": '"image","xmin","ymin","xmax","ymax","label"\n"a.jpg",11,21,50.5,60,"cat"',
    "open images": "ImageID,LabelName,XMin,XMax,YMin,YMax\na,cat,0.1,0.505,0.25,0.75",
    "via": make_via_csv(RECTANGLE, {"animal": "cat"}),
    "via, checkboxes": make_via_csv(RECTANGLE, {"Class": {"cat": True}, "note": "blurred"}),
    "via, polygon": make_via_csv(
        {"name": "polygon", "all_points_x": [10, 50.5, 30], "all_points_y": [60, 40, 20]}, {"label": "cat"}
    ),
    "x1 to x2": "file,label,x1,y1,x2,y2\na.jpg,cat,10,20,50.5,60",
    "x0 to x1": "file,width,height,label,x0,y0,x1,y1\na.jpg,100,80,cat,10,20,50.5,60",
    "corner and size": "file,label,x,y,width,height\na.jpg,cat,10,20,40.5,40",
    "minima and size": "file,label,x_min,y_min,w,h\na.jpg,cat,10,20,40.5,40",
    "center and size": "file,label,x_center,y_center,width,height\na.jpg,cat,0.3025,0.5,0.405,0.5",
    "spreadsheet": "\ufeffsep=;\r\nMy cats;;\r\n\r\nFile Name;CLASS;X min (px);Y min;X max;Y max;\r\n"
    ";;;;;;\r\nC:\\cats\\A.JPG; cat ;11;21;50,5;60;\r\n",
    "tabs": (HEADER + "a.jpg,cat,11,21,50.5,60").replace(",", "\t"),
    "joined files": HEADER + "# monday\n" + HEADER + 'a.jpg, cat, 11, 21, "50,5", 60',
}


@pytest.mark.parametrize("name", TABLES)
def test_read_csv_accepts_tool_and_spreadsheet_layouts(builder, name):
    builder.write("labels.csv", TABLES[name])
    assert (builder.load_boxes(), builder.load_problems()) == ({"a.jpg": [EXPECTED]}, [])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a.jpg,11,21,50,60,cat", "no header row"),
        (HEADER, "lists no images"),
        ("filename,xmin,ymin,xmax,ymax\na.jpg,11,21,50,60", "a class column"),
        ("filename,width,height,class,xmin,ymin,xmax\na.jpg,100,80,cat,11,21,50", "needs all of"),
        ("file,class,class,x1,y1,x2,y2", "names a column twice"),
        (HEADER + "a.jpg,cat,11,21,,60", "line 2"),
        (HEADER + "a.jpg,cat,11,21,50,5,60", "more cells than the header"),
        (HEADER + 'a.jpg,cat,11,21,"1,234",60', "thousands or a decimal"),
        ("file,class,x,y,w,h\na.jpg,cat,0.3,0.5,0.4,0.5", "corner or its center"),
        ((HEADER + "a.jpg,cat,11,21,50,60").encode("utf-16"), "not UTF-8"),
        (make_via_csv(RECTANGLE, {}), "needs one class"),
        (make_via_csv(RECTANGLE, {"color": "red", "animal": "cat"}), "needs one class"),
        (make_via_csv({"name": "point", "cx": 1, "cy": 2}, {"class": "cat"}), "its shape is a point"),
    ],
)
def test_read_csv_rejects_ambiguous_files(builder, text, cause):
    builder.write("labels.csv", text)
    assert cause in builder.load_error()


@pytest.mark.parametrize("text", [HEADER + "a.jpg,,,,,", make_via_csv({}, {})])
def test_read_csv_treats_a_row_without_a_box_as_background(builder, text):
    builder.write("labels.csv", text)
    assert builder.load_boxes() == {"a.jpg": []}


def test_read_csv_parses_split_and_flag_columns(builder):
    builder.write_images("b.jpg")
    rows = ["Training,yes,0,a.jpg,cat,1,1,9,9", "val,,1,b.jpg,cat,1,1,9,9"]
    builder.write("labels.csv", "split,difficult,iscrowd," + HEADER + "\n".join(rows))
    flags = [(s.splits, s.objects[0].difficult, s.objects[0].crowd) for s in builder.load().samples]
    assert flags == [(("train",), True, False), (("val",), False, True)]


def test_read_csv_merges_a_combined_file_with_split_files(builder):
    builder.write_images("b.jpg")
    rows = {"train": "a.jpg,cat,11,21,50.5,60\n", "test": "b.jpg,cat,11,21,50.5,60\n"}
    for name, text in (rows | {"all": "".join(rows.values())}).items():
        builder.write(f"{name}_labels.csv", HEADER + text)
    assert builder.load_boxes() == {"a.jpg": [EXPECTED], "b.jpg": [EXPECTED]}
    assert builder.load_splits() == {"a.jpg": "train", "b.jpg": "test"}
    builder.write("all_labels.csv", HEADER + "a.jpg,dog,11,21,50.5,60")
    assert "gives a.jpg other boxes" in builder.load_error()


def test_read_csv_applies_split_lists(builder):
    builder.write_images("day/b.jpg", "night/b.jpg")
    rows = [f"{name},cat,1,1,9,9\n" for name in ("a.jpg", "day/b.jpg", "night/b.jpg")]
    builder.write("labels.csv", HEADER + "".join(rows))
    builder.write("train.txt", "a\nday/b.jpg")
    builder.write("val.txt", "night/b")
    assert builder.load_splits() == {"a.jpg": "train", "day/b.jpg": "train", "night/b.jpg": "val"}
