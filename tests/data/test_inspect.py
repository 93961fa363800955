"""Data as Kaggle, Roboflow, Label Studio, kohya and the hub lay it out, seen through `inspect`."""

import json
import os
import subprocess
import sys
import unicodedata

import pytest
from laying_out import TEST, TRAIN, VAL, inspect, lay_out

NFD = unicodedata.normalize("NFD", "café")
RECORD = '{"format": "discreta.run"}'
STUDIO = "annotation_id,annotator,created_at,id,image,lead_time,pet,updated_at\n"


def jsonl(**captions):
    return "\n".join(json.dumps({"file_name": f"{k}.png", "text": v}) for k, v in captions.items())


def pets(folder, split):
    return {f"{folder}/{name}/0.png": (split, name) for name in ("cat", "dog")}


def flat(folder, split, names="abc"):
    labels = zip(names, ("cat", "dog", "cat"), strict=False)
    return {os.path.join(folder, f"{name}.png"): (split, label) for name, label in labels}  # noqa: PTH118


# Each case: the images with their right reading, the other files, and what is left out and why.
LABELLED = {
    "split folders of other names": (pets("training_set", TRAIN) | pets("test_set", TEST), {}, {}),
    "split folders in camel case": (
        pets("TrainData", TRAIN) | pets("valset", VAL) | pets("Test Images", TEST), {}, {},
    ),
    "split folders unpacked into their own names": (
        pets("seg_train/seg_train", TRAIN) | pets("seg_test/seg_test", TEST),
        {},
        {"seg_pred/seg_pred/0.png": "outside the split folders"},
    ),
    "split folders inside one more": (pets("x/train", TRAIN) | pets("x/eval", VAL), {}, {}),
    "a usual split name beside a look-alike": (
        pets("train", TRAIN) | pets("val", VAL), {}, {"val2/cat/0.png": "outside the split"},
    ),
    "splits inside the classes": (
        {f"{c}/{s}/0.png": (s, c) for c in ("cat", "dog") for s in (TRAIN, TEST)}, {}, {},
    ),
    "a test folder beside the classes": (
        {"cat/0.png": (TRAIN, "cat"), "dog/0.png": (TRAIN, "dog")} | pets("test", TEST), {}, {},
    ),
    "classes that sound like splits": (
        {f"{c}/0.png": (TRAIN, c) for c in ("bullet_train", "test_tube", "valid")}, {}, {},
    ),
    "Tiny ImageNet": (
        {f"train/{c}/images/0.png": (TRAIN, c) for c in ("n1", "n2")}
        | {"val/images/v.png": (VAL, "n2")},
        {"val/val_annotations.txt": "v.png\tn2\t0\t0\t9\t9\n"},
        {"test/images/0.png": "test split has no labels", "train/n1/n1_boxes.txt": "come from"},
    ),
    "Kaggle, with the same ids in train and test": (
        flat("train", TRAIN, "123"),
        {"trainLabels.csv": "id,label\n1,cat\n2,dog\n3.0,cat"},
        {"test/1.png": "no table gives it a label", "sampleSubmission.csv": "come from"},
    ),
    "Kaggle, with a column named after the subject": (
        flat("train_images", TRAIN),
        {"train.csv": "id_code,has_fur\na,cat\nb,dog\nc,cat", "test.csv": "id_code\nt"},
        {"test_images/t.png": "no table gives", "test.csv": "come from"},
    ),
    "Kaggle, with tables and folders for two splits": (
        flat("train/train", TRAIN) | flat("test", TEST, "ab"),
        {
            "Training_set.csv": "ImageId,ClassId\na.png,cat\nb.png,dog\nc.PNG,cat",
            "Testing_set.csv": "ImageId,ClassId\na.png,cat\nb.png,dog",
        },
        {},
    ),
    "Kaggle, with the images in parts": (
        flat("part_1", TRAIN, "ab") | flat("part_2", TRAIN, "cd"),
        {"HAM_metadata.csv": "image_id,dx,age\na,cat,1\nb,dog,2\nc,cat,3\nd,dog,4"},
        {},
    ),
    "a table for a flat validation folder": (
        pets("train", TRAIN) | flat("val", VAL, "a"), {"val.csv": "file,label\na.png,cat"}, {},
    ),
    "a table whose files lie in split folders": (
        flat("train", TRAIN, "ab") | flat("test", TEST, "a"),
        {"train.csv": "file,label\ntrain/a.png,cat\ntrain/b.png,dog\ntest/a.png,cat"},
        {"test/b.png": "no table gives"},
    ),
    "a table of bare names from split folders": (
        flat("train", TRAIN, "ab") | flat("valid", VAL, "c"),
        {"labels.csv": "file,label\na.png,cat\nb.png,dog\nc.png,cat"},
        {},
    ),
    "a split column of another name": (
        flat("train", TRAIN, "ab") | flat("test", TEST, "a"),
        {"x.csv": "file,label,Data Set\na.png,cat,train\nb.png,dog,train\na.png,cat,Test"},
        {},
    ),
    "fastai's flag for validation": (
        flat("", TRAIN, "ab") | flat("", VAL, "c"),
        {"train.csv": "path,label,is_valid\na.png,cat,False\nb.png,dog,False\nc.png,cat,True"},
        {},
    ),
    "a table in its own folder": (
        flat("images", TRAIN), {"annotations/x.tsv": "file\tclass\na\tcat\nb\tdog\nc\tcat"}, {},
    ),
    "the hub's metadata with labels": (
        flat("", TRAIN, "ab"),
        {"metadata.jsonl": jsonl(a="cat", b="dog").replace("text", "label")},
        {},
    ),
    "a table that only divides the classes": (
        pets("train", TRAIN),
        {"train/breeds.csv": "file,category\ncat/0.png,manx\ndog/0.png,pug"},
        {"train/breeds.csv": "come from"},
    ),
    "Roboflow": (
        {"train/a.png": (TRAIN, "Label"), "train/b.png": (TRAIN, "Hot Dog")}
        | {"valid/a.png": (VAL, "Hot Dog")},
        {
            "train/_classes.csv": "filename, Hot Dog, Label\na.png, 0, 1\nb.png, 1, 0\nc.png, 0, 0",
            "valid/_classes.csv": "Hot Dog, filename, note\n1, a.png, blurred",
            "README.roboflow.txt": "Exported",
        },
        {"train/c.png": "its row has no label"},
    ),
    "Label Studio": (
        flat("images", TRAIN, ["a 1", "b 2", "1a2b3c4d-c"]),
        {
            "project-1.csv": STUDIO
            + "1,1,t,1,/data/upload/1/9f1c2e70-a_1.png,2,cat,t\n"
            + '2,1,t,2,/data/local-files/?d=images/b%202.png,2,"{""choices"": [""dog""]}",t\n'
            + "3,1,t,3,s3://bucket/1a2b3c4d-c.png?token=1,2,cat,t\n"
            + ",,,4,/data/upload/1/9f1c2e71-d.png,,,\n"
        },
        {"images/d.png": "its row has no label"},
    ),
    "spellings of one label": (
        {f"{c}/0.png": (TRAIN, "café noir") for c in ("café noir", f"{NFD}\u00a0 noir ")}
        | {"a  b/0.png": (TRAIN, "a  b")},
        {},
        {},
    ),
    "runs, reports, masks and raw files": (
        pets("train", TRAIN),
        {"train/out/report.html": "", "train/out/.discreta": "", "train/run/run.json": RECORD},
        {
            **dict.fromkeys(("train/out/samples.png", "train/out/metrics.json"), "or a report"),
            **dict.fromkeys(("train/run/report/a.png", "train/run/run.json"), "in a run folder"),
            "train/cat/0_mask.png": "the mask of another",
            "train/cat/1.cr2": "cannot be read",
            "train/loose.png": "outside the class folders",
        },
    ),
}  # fmt: skip
CAPTIONED = {
    "kohya": (
        {"10_cat/a.png": (TRAIN, "one"), "10_train/a.png": (TRAIN, "two|three")},
        {"10_cat/a.caption": "one", "10_train/a.png.CAPTION": "two\nthree"},
        {},
    ),
    "OneTrainer, with two kinds of caption": (
        {"a.png": (TRAIN, "one"), "a_mask.png": (TRAIN, "a mask")},
        {"a.txt": "one", "a.caption": "other", "a_mask.txt": "a mask"},
        {"a-masklabel.png": "the mask of", "a.caption": "another caption file"},
    ),
    "JSON beside each image": (
        {"0/a.png": (TRAIN, "one"), "1/a.png": (TRAIN, "two")},
        {"0/a.json": '{"caption": "one"}', "1/a.json": '{"caption": "two"}'},
        {},
    ),
    "a decomposed name and a composed caption file": (
        {f"{NFD}/{NFD}.png": (TRAIN, "one")}, {f"{NFD}/café.txt": "one"}, {},
    ),
    "a decomposed name and a composed row": (
        {f"{NFD}.png": (TRAIN, "one")}, {"metadata.jsonl": jsonl(café="one")}, {},
    ),
    "metadata in each subfolder": (
        {"x/a.png": (TRAIN, "one"), "y/a.png": (TRAIN, "two")},
        {"x/metadata.jsonl": jsonl(a="one"), "y/metadata.csv": "file_name,prompt\na.png,two"},
        {},
    ),
    "metadata above split folders": (
        {"train/a.png": (TRAIN, "one"), "test/a.png": (TEST, "two")},
        {"metadata.jsonl": jsonl(**{"train/a": "one", "test/a": "two"})},
        {},
    ),
    "metadata with a split column": (
        {"a.png": (TRAIN, "one"), "b.png": (VAL, "two")},
        {"metadata.csv": "file_name,text,split\na.png,one,train\nb.png,two,val"},
        {},
    ),
    "a table for each split": (
        {"images/a.png": (TRAIN, "one"), "images/b.png": (TEST, "two")},
        {"train.jsonl": jsonl(a="one"), "test.jsonl": jsonl(b="two")},
        {},
    ),
    "caption files in split folders inside one more": (
        {"x/train2017/a.png": (TRAIN, "one"), "x/val2017/a.png": (VAL, "two")},
        {"x/train2017/a.txt": "one", "x/val2017/a.txt": "two"},
        {},
    ),
    "labels and a template": (
        {"train/a.png": (TRAIN, "a photo of a red fox")},
        {"train_labels.csv": "id,label\na,red_fox"},
        {"test/a.png": "no table gives"},
    ),
}  # fmt: skip


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("case", [*LABELLED, *CAPTIONED])
def test_each_file_is_read_rightly_or_left_out_with_its_reason(cli, case):
    expected, texts, reasons = (LABELLED | CAPTIONED)[case]
    lay_out([*expected, *reasons], texts)
    images, unused = inspect(cli, "didicm" if case in LABELLED else "aquarius")
    assert images == expected
    assert unused.keys() == reasons.keys()
    assert all(reasons[path] in unused[path] for path in unused), unused


@pytest.mark.parametrize(
    ("model", "images", "texts", "message"),
    [
        (
            "didicm",
            "a b",
            {"_classes.csv": "filename,x,y\na.png,1,0\nb.png,1,1"},
            "line 3: several labels (x, y)",
        ),
        (
            "didicm",
            "a",
            {"p.csv": 'image,choice\na.png,"{""choices"": [""x"", ""y""]}"'},
            "several labels",
        ),
        ("didicm", "x/a y/a", {"labels.csv": "id,label\na,cat"}, "a could be"),
        (
            "didicm",
            "train/1 test/1 test/2",
            {"labels.csv": "id,label\n1,x\n2,y"},
            "1 of its images are not",
        ),
        (
            "didicm",
            "x/a y/b",
            {"labels.csv": "file,label\nx/a.png,x\nx/b.png,y"},
            "1 of its images are not",
        ),
        ("didicm", "train_set/a test_set/a", {}, "its images have no labels"),
        ("didicm", "train/a test/a x/a", {}, "if test, train are splits, their images need labels"),
        ("didicm", "train/x/a train/y/a val/a", {}, "1 images have no label"),
        ("didicm", "train/x/a train/y/a val/z/a", {}, "classes that training lacks: 'z'"),
        ("didicm", "train/a test/b", {"train.csv": "id,u,v\na,1,x"}, "The columns are: id, u, v"),
        ("aquarius", "x/a y/a", {"x/a.caption": "one"}, "1 images have no caption"),
        ("aquarius", "x/a y/a", {"x/metadata.jsonl": jsonl(a="one")}, "1 images have no caption"),
        ("aquarius", "x/a y/a", {"x/meta.jsonl": jsonl(a="one")}, "meta.jsonl holds them"),
        (
            "aquarius",
            "x/a y/a",
            {"meta_cap.json": '{"a": {"caption": "one"}}'},
            "meta_cap.json holds",
        ),
        ("aquarius", "x/a y/a", {"captions.txt": "image,caption\na.png,one"}, "captions.txt holds"),
        ("aquarius", "x/a y/a", {"captions/a.txt": "one"}, "a.txt holds"),
        (
            "aquarius",
            "x/a y/a",
            {"x/metadata.csv": "file,words\na.png,a cat"},
            "metadata.csv holds",
        ),
        ("aquarius", "10_cat/a 10_cat/b", {}, "2 images have no caption"),
    ],
)
def test_an_ambiguous_layout_is_refused_with_its_cause(cli, model, images, texts, message):
    lay_out([f"{name}.png" for name in images.split()], texts)
    status, out, error = cli(model, "inspect", "data", "--json")
    assert (status, out) == (2, "")
    assert message in error


def test_the_path_of_a_table_reads_that_table_alone(cli):
    lay_out(flat("images", TRAIN), {"labels/two.csv": "id,label\na,cat\nb,dog", "labels.csv": "x"})
    assert inspect(cli, "didicm", "data/labels/two.csv") == (flat("images", TRAIN, "ab"), {})


def test_the_text_shows_classes_with_counts_and_what_was_left_out(cli):
    lay_out([*pets("train", TRAIN), "train/cat/1.png", "val/dog/0.png", "cover.png"])
    lines = [" ".join(line.split()) for line in cli("didicm", "inspect", "data")[1].splitlines()]
    assert {"layout: split folders of class folders", "cat 2 0", "dog 1 1"} < set(lines)
    assert lines[-1] == "1 file (outside the split folders): cover.png"


def test_inspect_shows_captions_without_importing_torch():
    lay_out(["a.png"], {"a.txt": "a red bus"})
    code = "import sys, discreta.cli as c; c.main(sys.argv[1:]); print('torch' in sys.modules)"
    out = subprocess.check_output(
        [sys.executable, "-c", code, "aquarius", "inspect", "data"], text=True
    )
    assert "a.png: a red bus" in out
    assert out.endswith("False\n")
