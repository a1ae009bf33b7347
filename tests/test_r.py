"""The R kernel, beside the real IRkernel."""

import io
import json
import shlex

import pytest
from PIL import Image
from support import run_in_image

import kernelexec

CELLS = [
    "1 + 1",
    "c(a = 'x', b = '<y>')",
    "head(iris, 3)",
    "matrix(1:4, 2)",
    "list(a = 1, b = 'two')",
    "factor(c('u', 'v'))",
    "cat('a\\n'); 2; print(3); invisible(4)",
    "message('note')",
    "warning('careful')",
    "f <- function() stop('broken'); f()",
    "IRdisplay::display_html('<b>hi</b>'); IRdisplay::display_markdown('*md*')",
    "plot(cars); abline(h = 50); hist(precip)",
    "options(repr.plot.width = 4, repr.plot.height = 3, repr.plot.res = 50); plot(1)",
]
DRIVER = """
import json, sys
from jupyter_client.manager import start_new_kernel
manager, client = start_new_kernel(kernel_name="ir")
results = []
for cell in json.loads(sys.argv[1]):
    results.append([])
    client.execute_interactive(cell, stop_on_error=False, output_hook=lambda m: results[-1].append({"output_type": m["msg_type"], **m["content"]}))
manager.shutdown_kernel(now=True)
print(json.dumps([[o for o in r if o["output_type"] in ("stream", "display_data", "error")] for r in results]))
"""


def essence(output):
    """All but the wording of plain text and warnings, where a cell follows Rscript."""
    if output["output_type"] == "stream":
        return output["name"], output["text"] if output["name"] == "stdout" else None
    if output["output_type"] == "error":
        return output["ename"], output["evalue"].strip().rpartition(": ")[2]
    data = output["data"]
    if "image/png" in data:
        import base64

        return Image.open(io.BytesIO(base64.b64decode(data["image/png"]))).size
    return {kind: form for kind, form in data.items() if kind != "text/plain"}


def test_outputs_are_those_of_irkernel(box, tmp_path):
    stock = run_in_image(["python", "-c", DRIVER, json.dumps(CELLS)], tmp_path)
    with box.session(language="r") as session:
        for cell, expected in zip(CELLS, json.loads(stock.stdout), strict=True):
            assert list(map(essence, session.run(cell).outputs)) == list(map(essence, expected)), cell


def test_a_page_is_on_white_and_has_cjk_glyphs(box):
    pages = box.run("plot(1, main = '東京'); plot(1, main = '大阪')", language="r").images
    first, second = (Image.open(io.BytesIO(page.data)).convert("RGBA") for page in pages)
    assert (first.size, first.getpixel((0, 0))) == ((840, 840), (255, 255, 255, 255))
    assert first.tobytes() != second.tobytes()


@pytest.mark.parametrize(
    ("code", "names"),
    [
        ("p; ggsave('p.png', p, width = 3, height = 2)", ["p.png"]),
        (
            "ggsave('p.png', p, width = 3, height = 2); print(p); p + ggtitle('other')",
            ["p.png", "figure-2.png"],
        ),
        ("ggsave('p.png', p, width = 3, height = 2); theme_set(theme_dark()); p", ["figure-1.png", "p.png"]),
        ("ggsave('p.png', p, width = 3, height = 2); p; grid::grid.text('note')", ["figure-1.png", "p.png"]),
        ("plot(1); options(repr.plot.width = 9); abline(h = 1); plot(2)", ["figure-1.png", "figure-2.png"]),
        ("par(mfrow = 1:2); options(repr.plot.width = 9); plot(1); plot(2)", ["figure-1.png"]),
        ("g <- ggplotGrob(p)", []),
        ("plot(1); quit()", ["figure-1.png"]),
        ("plot(1); stop('late')", ["figure-1.png"]),
        ("plot(1); invisible(dev.off()); plot(2)", ["figure-1.png", "figure-2.png"]),
        ("lattice::xyplot(dist ~ speed, cars)", ["figure-1.png"]),
    ],
)
def test_each_picture_comes_once(box, code, names):
    setup = "library(ggplot2); p <- ggplot(cars, aes(speed, dist)) + geom_point()\n"
    box.warm(setup, language="r")
    assert [image.name for image in box.run(setup + code, language="r").images] == names


def test_text_and_messages_keep_their_order(box):
    assert box.run("for (n in 1:3) { cat(n, ''); message(-n) }", language="r").output == "1 -1\n2 -2\n3 -3\n"


@pytest.mark.parametrize(
    ("code", "report"),
    [
        ("stop('plain')", "Error: plain"),
        ("nope", "Error: object 'nope' not found"),
        (
            "g <- function(x) log(x); f <- function() g('a'); f()",
            "Error in log(x) : non-numeric argument to mathematical function\nCalls: f -> g",
        ),
    ],
)
def test_an_error_reads_as_rs_own(box, code, report):
    result = box.run(code, language="r")
    assert (result.error.name, result.output) == ("ERROR", report + "\n")


def test_a_wide_tibble_shows_every_column(box):
    result = box.run("tibble::as_tibble(setNames(as.list(1:40), paste0('column_', 1:40)))", language="r")
    assert "column_40" in result.output
    assert "more variables" not in result.output


def test_no_trace_of_python_shows(box):
    code = "cat(commandArgs(), search(), loadedNamespaces(), grep('RPY|R_SESSION', names(Sys.getenv()), value = TRUE))"
    assert "py" not in box.run(code, language="r").output.lower()


def test_a_cell_has_as_much_room_before_a_collection_as_a_script(box):
    room = "heap <- gc()['Vcells', ]; cat((heap[['gc trigger']] - heap[['used']]) * 8 / 2^20)"
    box.warm(room, language="r")
    in_a_script = box.run(f"Rscript -e {shlex.quote(room)}", language="bash").stdout
    assert float(box.run(room, language="r").stdout) >= float(in_a_script) > 50


def test_a_failed_cell_leaves_no_sink_or_device_to_swallow_the_next(box):
    with box.session(language="r") as session:
        session.run("sink('a.txt'); png('a.png'); plot(1); stop('x')")
        assert session.run("1 + 1; plot(2)").output == "[1] 2\n[image: figure-1.png]\n"


def pixels(picture):
    return Image.open(io.BytesIO(picture.data)).convert("RGB").tobytes()


@pytest.mark.parametrize(
    ("cells", "as_one_cell"),
    [
        (
            ["plot(cars)", "1", "abline(h = 50)", "legend('top', 'a', pch = 1)"],
            "plot(cars); abline(h = 50); legend('top', 'a', pch = 1)",
        ),
        (["plot(cars); stop('late')", "curve(x^2, add = TRUE)"], "plot(cars); curve(x^2, add = TRUE)"),
        (["plot(1)", "par(new = TRUE); plot(1:2)"], "plot(1); par(new = TRUE); plot(1:2)"),
        (["lattice::xyplot(1 ~ 1)", "grid::grid.text('a')"], "lattice::xyplot(1 ~ 1); grid::grid.text('a')"),
        (["par(mfrow = 1:2); plot(1)", "plot(cars)"], "plot(cars)"),
        (["plot(1)", "par(mfrow = 1:2); plot(1); plot(2)"], "par(mfrow = 1:2); plot(1); plot(2)"),
        (["plot(1)", "layout(cbind(1, 1, 2)); plot(1); plot(2)"], "layout(cbind(1, 1, 2)); plot(1); plot(2)"),
        (["plot(cars)", "plot(cars)"], "plot(cars)"),
        (["plot(cars)", "kept <- recordPlot()", "plot(1)", "kept"], "plot(cars)"),
        (
            ["plot(cars)", "dev.copy(png, 'a.png'); dev.off()"],
            "png('a.png', bg = 'white'); plot(cars); dev.off()",
        ),
    ],
)
def test_a_later_cell_can_add_to_the_last_plot_or_start_afresh(box, cells, as_one_cell):
    with box.session(language="r") as session:
        *_, last = [session.run(cell) for cell in cells]
        assert session.run("1; graphics.off()").images == []
    assert list(map(pixels, last.images)) == list(map(pixels, box.run(as_one_cell, language="r").images)), last.output


def test_dev_new_sets_the_size_of_its_pages(box):
    pages = box.run("dev.new(width = 5, height = 2); plot(1); plot(2)", language="r").images
    assert [Image.open(io.BytesIO(page.data)).size for page in pages] == [(600, 240)] * 2


@pytest.mark.parametrize("types", [["image/svg+xml"], ["image/png", "image/svg+xml"], ["image/jpeg"]])
def test_plots_come_in_the_types_that_are_asked_for(box, types):
    code = f"options(jupyter.plot_mimetypes = c({str(types)[1:-1]})); plot(1); par(mfrow = 1:2); plot(2); plot(3)"
    outputs = box.run(code, language="r").outputs
    assert [set(output["data"]) for output in outputs] == [{"text/plain", *types}] * 2


def test_a_plot_that_is_open_at_the_deadline_is_kept(box):
    result = box.run("plot(cars); Sys.sleep(60)", language="r", timeout=1)
    assert (result.status, len(result.images)) == ("timeout", 1)


def test_en_us_sorts_and_counts_as_en_us(box):
    code = "invisible(Sys.setlocale('LC_ALL', 'en_US.UTF-8')); cat(sort(c('B', 'a')), Sys.localeconv()[['currency_symbol']])"
    assert box.run(code, language="r").output == "a B $"
    assert box.run("printf 'B\\na\\n' | LC_ALL=en_US.UTF-8 sort", language="bash").output == "a\nB\n"


def test_advice_on_packages_comes_only_when_one_is_missing(box):
    assert "r_packages=" in box.run("library(nope)", language="r").output
    assert "r_packages=" in box.run("install.packages('nope')", language="r").output
    assert "r_packages=" not in box.run("stop('there is no package called x')", language="r").output


@pytest.mark.parametrize("spares", [0, 1])
def test_showing_a_value_does_not_change_how_later_ones_print(spares):
    code = (
        "options(repr.plot.width = 3); 1\nprint(structure(data.frame(a = 1), class = c('tbl_df', 'tbl', 'data.frame')))"
    )
    with kernelexec.Interpreter(spares=spares, language="r") as box:
        result = box.run(f"{code}\n2; cat(getOption('repr.plot.width')); library(tibble); print(tibble(b = 2))")
    assert result.stdout.startswith("  a\n1 1\n3# A tibble: 1 × 1\n")


def test_the_plots_of_forked_workers_all_come_back(box):
    code = "invisible(parallel::mclapply(1:4, function(n) { plot(seq_len(n)); dev.off() }, mc.cores = 2))"
    result = box.run(code, language="r")
    assert len({image.data for image in result.images}) == 4


def test_a_cell_can_remove_the_folder_for_pages(box):
    result = box.run("unlink('/run/r-pages', recursive = TRUE); 1 + 1; cat('after')", language="r")
    assert (result.status, result.output) == ("ok", "[1] 2\nafter")
