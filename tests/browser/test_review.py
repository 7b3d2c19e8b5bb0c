import shlex
import shutil
from dataclasses import replace
from pathlib import PureWindowsPath

import chromium
import numpy as np
import pytest
import tiny

import pipeline
from pipeline import UserError
from pipeline.analysis.active_learning import project_features, select_labelling_order
from pipeline.data.corrections import read_corrections
from pipeline.data.spreadsheet import parse_csv
from pipeline.reporting.review import ReviewItem, ReviewQueue, write_review_page
from pipeline.reporting.text import format_training_result
from pipeline.runs.directory import RunDirectory
from pipeline.services.review import create_review_page, find_common_directory
from pipeline.tasks import create_task

MISLABELLED_PATH = "bee/0_99.png"
RIDGE_SETTINGS = {
    "model.hidden_units": 0,
    "stage1.optimizer": "lbfgs",
    "stage1.epochs": 1,
    "stage2.epochs": 0,
    "stage3.epochs": 0,
}


@pytest.fixture(scope="module")
def page():
    with chromium.open_page() as page:
        yield page


@pytest.fixture(scope="module")
def trained_run(tmp_path_factory):
    """A run with one mislabelled image, and a directory of new images, under a path that needs quoting."""
    root = tmp_path_factory.mktemp("loop") / "it's #1"
    data = tiny.write_classes(root / "data", numbers=range(20))
    tiny.generate_image(0, 99).save(data / MISLABELLED_PATH)
    (root / "new").mkdir()
    for kind in range(4):
        for number in (100, 101):
            tiny.generate_image(kind, number).save(root / f"new/{kind}, {number}.png")
    shutil.copy(data / "cat/2_0.png", root / "new/a copy.png")
    (root / "new/broken.png").write_bytes(b"no image")
    return tiny.train_run(data, root / "run", RIDGE_SETTINGS, evaluate=True).run


def press_keys(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def get_decisions(page):
    return page.locator("#cards .decision:not(:empty)").all_text_contents()


def export_decisions(page, directory):
    """Return the path of the saved table, and the training command as a list of words."""
    with page.expect_download() as download:
        press_keys(page, "s")
    download.value.save_as(file := directory / download.value.suggested_filename)
    page.locator("#download-directory").fill(str(directory))
    command = shlex.split(page.locator("#command").inner_text())
    press_keys(page, "Escape")
    return file, command


def test_decisions_survive_undo_and_reload_and_the_shown_command_trains_with_them(trained_run, page):
    root = trained_run.parent
    before = tiny.read_file_contents(trained_run.parent / "data")
    page.goto(create_review_page(trained_run, [root / "new"]).as_uri())
    names = page.locator("#cards .path").all_inner_texts()
    assert sorted(names) == [f"{kind}, {number}.png" for kind in range(4) for number in (100, 101)]
    press_keys(page, "2", "x", "u", "3", "x", "n")
    page.keyboard.type('=<b>"猫", x</b>')
    press_keys(page, "Enter", "l")
    page.keyboard.type("AN")
    press_keys(page, "Enter")
    expected = ["Now: bee", "Now: cat", "Excluded", 'Now: =<b>"猫", x</b>', "Now: ant"]
    assert get_decisions(page) == expected
    page.reload()
    assert (get_decisions(page), page.locator("#cards b").count()) == (expected, 0)
    assert names[5] in page.locator("[aria-current]").inner_text()
    page.get_by_role("button", name="Labels to check").click()
    assert MISLABELLED_PATH in page.locator("[aria-current]").inner_text()
    press_keys(page, "k", "u", "z")
    assert page.locator("#zoom-view img").bounding_box()["width"] > 300
    press_keys(page, "a", "Escape")
    assert chromium.fits_viewport(page)

    file, (*words, source, _, run, _, setting) = export_decisions(page, root)
    assert (words, source, run) == (["stagefit", "train", "--from"], str(trained_run), f"{trained_run}-2")
    result = pipeline.train(None, run, overrides=[setting], from_run=source)
    second = result.run
    labels = {row["path"]: row["label"] for row in parse_csv((second / "split.csv").read_text("utf-8"))}
    new = [labels.get(str(root / "new" / name)) for name in names[:6]]
    assert (labels[MISLABELLED_PATH], new) == ("ant", ["bee", "cat", None, '=<b>"猫", x</b>', "ant", None])
    assert format_training_result(result).splitlines()[-1].startswith("Against the model before: On the same")
    assert tiny.read_file_contents(root / "data") == before

    press_keys(page, "u")
    other_file, other_command = export_decisions(page, root)
    assert other_file != file
    assert other_command[5] != run

    page.goto(create_review_page(second, [root / "new"]).as_uri())
    assert (sorted(page.locator("#cards .path").all_inner_texts()), get_decisions(page)) == (sorted(names[5:]), [])


def open_items(page, trained_run, directory, task, items):
    checkpoint = RunDirectory(trained_run).read_trained_checkpoint()
    checkpoint = replace(checkpoint, state=checkpoint.state.model_copy(update={"task": task}))
    write_review_page(directory / "page.html", directory / "run", checkpoint, [ReviewQueue("All", "", items)])
    page.goto((directory / "page.html").as_uri())


def export_labels(page, directory):
    return {path: row.label for path, row in read_corrections([export_decisions(page, directory)[0]]).items()}


def create_items(directory, count, label="ant", suggested_label="bee"):
    """Return items that show one generated image."""
    tiny.generate_image(0, 0).save(image_path := directory / "image.png")
    return [ReviewItem(f"p{index}", image_path, f"p{index}", label, suggested_label) for index in range(count)]


def test_multi_label_edits_start_from_the_suggestion_and_are_never_discarded(trained_run, page, tmp_path):
    items = create_items(tmp_path, 6, "rust", "mould|rust")
    open_items(page, trained_run, tmp_path, create_task("multi", ["mould", "rust", "spot"]), items)
    press_keys(page, "l")
    page.keyboard.type("mould")
    press_keys(page, "Enter", "a", "3")
    assert page.locator("#keep").is_disabled()
    press_keys(page, "k", "a", "1", "2")
    page.get_by_role("button", name="Next").click()
    press_keys(page, "n")
    page.keyboard.type("a|b")
    press_keys(page, "Enter", "Backspace", "Backspace", "Enter", "ArrowRight", "k", "2")
    assert export_labels(page, tmp_path) == {
        "p0": "mould|rust",
        "p1": "mould|rust|spot",
        "p2": "",
        "p3": "a|mould|rust",
        "p4": "rust",
        "p5": "mould",
    }


def test_a_number_is_typed_and_other_text_or_an_outlier_is_refused(trained_run, page, tmp_path):
    items = [ReviewItem(path, tmp_path / path, path, "1.0", "0.5") for path in ("007", "b", "c")]
    open_items(page, trained_run, tmp_path, create_task("number", ["0", "1"], "size"), items)
    press_keys(page, "l")
    for text in ("0,5", "33", "-5"):
        page.locator("#query").fill(text)
        press_keys(page, "Enter")
        assert get_decisions(page) == []
    assert "from 0 to 1" in page.locator("#hint").inner_text()
    page.get_by_role("button", name="Set it to -5 anyway").click()
    press_keys(page, "l")
    page.locator("#query").fill("0.33")
    press_keys(page, "Enter", "a")
    assert export_labels(page, tmp_path) == {"007": "-5", "b": "0.33", "c": "0.5"}


def test_the_finder_matches_each_word_and_never_preselects_a_new_class(trained_run, page, tmp_path):
    task = create_task("single", ["Audi S4 Sedan 2007", "Audi S4 Sedan 2012", "Audi S5 Coupe 2012"])
    open_items(page, trained_run, tmp_path, task, create_items(tmp_path, 2))
    press_keys(page, "l")
    page.keyboard.type("s4 2012")
    press_keys(page, "Enter", "l")
    page.keyboard.type("s6")
    press_keys(page, "Enter")
    assert get_decisions(page) == ["Now: Audi S4 Sedan 2012"]
    page.get_by_role("button", name="New class: s6").click()
    export_decisions(page, tmp_path)
    assert page.locator("#new-classes").text_content() == "New classes: s6."


def test_action_buttons_keep_their_positions_on_a_phone(trained_run, page, tmp_path):
    items = create_items(tmp_path, 12)
    items[5] = items[5]._replace(label=None)
    open_items(page, trained_run, tmp_path, tiny.TASK, items)
    layouts = set()
    for _ in items:
        boxes = page.locator("#actions button").evaluate_all("buttons => buttons.map(b => b.getBoundingClientRect())")
        layouts.add(str(boxes))
        press_keys(page, "a")
    assert (len(layouts), len(get_decisions(page))) == (1, 12)


def test_no_key_overwrites_a_decision_at_the_end_of_a_list_or_after_a_reload(trained_run, page, tmp_path):
    open_items(page, trained_run, tmp_path, tiny.TASK, create_items(tmp_path, 3))
    press_keys(page, "ArrowRight", "2", "2", "3", "x")
    page.reload()
    press_keys(page, "x")
    assert get_decisions(page) == ["Now: cat", "Now: bee", "Now: bee"]


def test_a_key_scrolls_to_a_hidden_image_instead_of_deciding_it(trained_run, page, tmp_path):
    open_items(page, trained_run, tmp_path, tiny.TASK, create_items(tmp_path, 30))
    page.evaluate("scrollTo(0, 1500)")
    press_keys(page, "a")
    assert get_decisions(page) == []
    press_keys(page, "a")
    assert get_decisions(page) == ["Now: bee"]


def test_a_held_key_or_a_double_tap_decides_one_image(trained_run, page, tmp_path):
    open_items(page, trained_run, tmp_path, tiny.TASK, create_items(tmp_path, 9))
    page.locator("#accept").focus()
    for key in ("Enter", "a"):
        for _ in range(3):
            page.keyboard.down(key)
        page.keyboard.up(key)
    page.locator("#accept").dblclick()
    assert len(get_decisions(page)) == 3


def test_a_phone_shows_every_class_button_and_magnifies_the_larger_view(trained_run, page, tmp_path):
    task = create_task("single", [f"A class with the long name {index}" for index in range(9)])
    open_items(page, trained_run, tmp_path, task, create_items(tmp_path, 2))
    assert page.locator("#choices").evaluate("box => box.scrollHeight <= box.clientHeight")
    card_width = page.locator("#cards img").first.bounding_box()["width"]
    press_keys(page, "z")
    assert page.locator("#zoom-view img").bounding_box()["width"] > 2 * card_width
    page.locator("#zoom-view img").click()
    assert page.locator("#zoom-view img").bounding_box()["width"] > 6 * card_width
    assert chromium.fits_viewport(page)


def test_images_on_two_drives_have_no_common_directory():
    paths = [PureWindowsPath(path) for path in ("C:/a/b/1.png", "C:/a/2.png", "D:/a/3.png")]
    assert (find_common_directory(paths[:2]), find_common_directory(paths)) == (PureWindowsPath("C:/a"), None)


def test_the_command_is_quoted_for_windows(trained_run, page, tmp_path):
    open_items(page, trained_run, tmp_path, tiny.TASK, [])
    words = ["C:\\runs\\a", "C:\\my runs\\", "C:\\R&D", 'key="a b"', "it's"]
    quoted_words = page.evaluate("words => (pageData.isWindows = true) && words.map(quoteShellWord)", words)
    assert quoted_words == [r"C:\runs\a", r'"C:\my runs\\"', r'"C:\R&D"', r'"key=\"a b\""', '"it\'s"']


def test_review_refuses_to_write_into_the_data_or_over_a_file_or_with_nothing_new(trained_run, tmp_path):
    (tmp_path / "mine.html").write_text("mine")
    for images, out, cause in (
        ([], trained_run.parent / "data/page.html", "inside the data"),
        ([], tmp_path / "mine.html", "not a page of stagefit's"),
        ([trained_run.parent / "data"], None, "already has"),
        ([trained_run.parent / "new/broken.png"], None, "no readable image"),
    ):
        with pytest.raises(UserError, match=cause):
            create_review_page(trained_run, images, output_path=out)


def test_labelling_order_prefers_uncertain_and_unfamiliar_images_and_defers_near_duplicates():
    points = project_features(np.eye(5, dtype=np.float32)[[0, 0, 1, 2, 3, 4]])
    uncertainties, unfamiliar = np.array([0.9, 0.89, 0.1, 0.0, 0.8, 0.0]), np.arange(6) == 3
    assert select_labelling_order(points, uncertainties, unfamiliar, 9) == [0, 4, 3, 2, 5, 1]
    assert select_labelling_order(np.ones((3, 4), np.float32), np.zeros(3), np.zeros(3, bool), 3) == [0, 1, 2]
