"""The page in a real browser."""

import shutil
from pathlib import Path

import pytest

from lowering.tools.viewer.formats import write_view
from lowering.tools.viewer.viewed_model import open_viewed_model

LARGE = Path(__file__).parents[4] / "shared" / "configs" / "iquest-loop-40b.json"


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as driver:
        launched = driver.chromium.launch(executable_path=chromium, args=["--disable-gpu"])
        yield launched
        launched.close()


@pytest.fixture
def show(browser, tmp_path):
    """Opens a source's page offline. It must raise no error, and ask for nothing but itself."""
    context, out = browser.new_context(offline=True), tmp_path / "view.html"
    errors, requests = [], []

    def open_page(source, **options):
        write_view(open_viewed_model(str(source), **options), out)
        page = context.new_page()
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(out.as_uri())
        return page

    yield open_page
    context.close()
    assert not errors
    assert set(requests) == {out.as_uri()}


def titles(page, boxes):
    return sorted(page.locator(f"{boxes} .title").all_text_contents())


def box(page, title):
    return page.locator("#after .box", has=page.get_by_text(title, exact=True)).first


def facts(page):
    names, values = (page.locator(f"#panel {tag}").all_text_contents() for tag in ("dt", "dd"))
    return dict(zip(names, values, strict=True))


def find(page, query):
    page.fill("#search", query)
    page.keyboard.press("Enter")


def test_a_click_opens_a_block_and_going_back_closes_it(show, config):
    page = show(config())
    box(page, "Feed-forward").click()
    assert page.inner_text("#panel h2") == "Block 0"
    assert titles(page, ".box").count("PanelGateUp") == 2
    assert titles(page, ".box").count("feed_forward.down.weight") == 1
    page.go_back()
    assert page.inner_text("#panel h2") == "Architecture"


def test_a_node_shows_its_types_weights_work_and_kernel(show, config):
    page = show(config())
    box(page, "LoopGate").click()
    box(page, "LoopGate").click()
    shown = facts(page)
    assert shown["our kernel"].startswith("yes")
    assert shown["weight bytes"] == str(4 * (4 * 16 + 4))
    assert shown["operations per token"] == str(2 * 4 * 16)
    assert "weight: blocks.0.loop_gate.weight\nfloat32 [4, 16]" in page.inner_text("#panel")


def test_no_kernel_of_ours_runs_on_the_standard_target(show, config):
    page = show(config(), target="onnx")
    find(page, "LoopGate")
    assert facts(page)["our kernel"].startswith("no")


def test_a_kernel_counts_only_on_the_targets_own_provider(show, config):
    page = show(config(), target="cuda")
    assert facts(page)["activations"] == "bfloat16"
    shown = {}
    for op in ("LoopAttention", "SwiGLU"):
        find(page, op)
        shown[op] = facts(page)["our kernel"], facts(page)["kernels exist for"]
    assert shown == {"LoopAttention": ("yes, on cuda", "cuda"), "SwiGLU": ("no, its body", "cpu")}


def test_each_cuda_pass_opens_on_the_nodes_that_it_adds(show, config):
    page, added = show(config(), target="cuda"), {}
    box(page, "Feed-forward").click()
    for step in ("move_padding", "fuse_loop_attention", "narrow_activations"):
        page.get_by_role("button", name=step).click()
        added[step] = set(titles(page, "#after .box.added"))
    assert added == {
        "move_padding": {"PlaceTokens", "Add"},
        "fuse_loop_attention": {"LoopAttention"},
        "narrow_activations": {"Cast"},
    }


def test_blocks_that_share_a_picture_keep_their_own_attributes(show, config):
    page = show(config(num_hidden_layers=5))
    margins = []
    for block in (1, 2):
        find(page, f"LastPositions loops.1.blocks.{block - 1}.output")
        assert page.input_value("#block") == str(block)
        margins.append(int(facts(page)["extra"]))
    assert margins[0] - margins[1] == 8 - 1  # a window, less the token itself


@pytest.mark.parametrize(
    ("step", "removed", "added"),
    [
        ("fuse_loop_gate", "Add Mul ReduceSum Reshape Sigmoid", "LoopGate"),
        ("fuse_gated_residual", "Add Mul Mul Reshape Reshape Reshape Reshape Sub", "GatedResidual"),
    ],
)
def test_a_fusion_shows_the_arithmetic_beside_the_op_it_becomes(show, config, step, removed, added):
    page = show(config())
    page.get_by_role("button", name=step).click()
    assert titles(page, "#before .box.removed") == removed.split()
    assert titles(page, "#after .box.added") == [added]
    page.locator("#before .box.removed", has_text="Mul").first.click()
    assert page.inner_text("#panel h2") == "Mul"


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_the_arrow_keys_go_through_every_pass(show, config, target):
    page, seen = show(config(loop_num=3), target=target), []
    names = [step.name for step in open_viewed_model(config(loop_num=3), target).steps]
    for _ in names:
        page.keyboard.press("ArrowRight")
        seen.append(page.inner_text("#steps [aria-current=true]").splitlines()[0])
    assert seen == names


def test_a_weight_leads_to_its_readers_in_every_loop(show, config):
    page = show(config(loop_num=3))
    find(page, "blocks.2.attention.key.weight")
    page.locator("#panel").get_by_text("blocks.2.attention.key.weight").click()
    readers = page.locator("#panel .row small")
    assert readers.all_text_contents() == [f"loop {loop}, block 2" for loop in (1, 2, 3)]
    readers.last.click()
    assert page.input_value("#loop") == "3"
    assert page.locator(".box.selected").count() == 1


def test_dragging_pans_and_the_wheel_zooms_about_the_pointer(show, config):
    page = show(config())
    start = box(page, "Head").bounding_box()
    x, y = round(start["x"]) + 5, round(start["y"]) + 5
    page.mouse.move(x, y)
    page.mouse.down()
    page.mouse.move(x - 60, y - 40)
    page.mouse.up()
    moved = box(page, "Head").bounding_box()
    assert (moved["x"] - start["x"], moved["y"] - start["y"]) == pytest.approx((-60, -40), abs=1)
    before = page.get_attribute("#after svg", "style")
    page.mouse.wheel(0, -300)
    page.wait_for_selector(f'#after svg:not([style="{before}"])')
    zoomed = box(page, "Head").bounding_box()
    assert zoomed["width"] > 1.3 * moved["width"]
    assert (zoomed["x"], zoomed["y"]) == pytest.approx((moved["x"], moved["y"]), abs=10)


def test_names_and_faults_stay_text(show, hostile_config):
    page = show(hostile_config)
    assert page.title() == Path(hostile_config).name.replace("\x07", "\ufffd")
    assert "</script><script>document.title=2</script>" in page.inner_text("#faults")
    assert (page.locator("img").count(), page.locator("script").count()) == (0, 2)
    assert "LoopGate" in titles(page, ".box")


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_text_stands_out_from_the_page(show, config, scheme):
    page = show(config())
    page.emulate_media(color_scheme=scheme)
    brightness = (
        "(e, name) => getComputedStyle(e)[name].match(/\\d+/g).reduce((a, b) => +a + +b) / 3"
    )
    paper = page.locator("body").evaluate(brightness, "backgroundColor")
    ink = page.locator(".box .title").first.evaluate(brightness, "fill")
    assert (paper - ink if scheme == "light" else ink - paper) > 180


@pytest.mark.skipif(not LARGE.is_file(), reason="the published configs are absent")
def test_the_40b_model_is_a_small_file_and_never_more_than_a_block_on_screen(show, tmp_path):
    page = show(LARGE)
    assert (tmp_path / "view.html").stat().st_size < 5_000_000
    assert facts(page)["parameters"] == "39.8 G"
    find(page, "GatedResidual 79")
    assert page.input_value("#block") == "79"
    assert page.locator("*").count() < 2000
