"""matplotlib's figures: after show(), in other formats, and in every script."""

import io

import pytest
from PIL import Image
from support import run_in_image

PLOT = "import matplotlib.pyplot as plt\n"
SHOWN = PLOT + "plt.bar(['oats', 'rye'], [1, 3], color='red', label='crop')\nplt.show()\n"


def colours(picture):
    return {colour for _, colour in Image.open(io.BytesIO(picture.data)).convert("RGB").getcolors(10**6)}


@pytest.mark.parametrize(
    "change",
    [
        "plt.suptitle('Harvest'); plt.xlabel('x'); plt.tight_layout()",
        "plt.axhline(2); plt.text(0, 2, 'mean'); plt.grid(True); plt.ylim(0, 9)",
        "plt.legend(); plt.xticks(rotation=45)",
        "plt.gca().set_title('Harvest'); plt.gcf().set_size_inches(3, 2)",
        "plt.figure(1); plt.yscale('log')",
        "plt.ylim(0, plt.ylim()[1] * 1.2); plt.xlim(*plt.gca().get_xlim()[::-1])",
        "plt.setp(plt.xticks()[1], rotation=30); plt.setp(plt.gca().get_yticklabels(), color='blue')",
        "plt.gcf().axes[0].set_title('Harvest')",
        "import seaborn; seaborn.despine()",
        "axes = plt.gca(); axes.spines[['top', 'right']].set_visible(False); axes.yaxis.set_major_formatter('{x} t')",
        "plt.title('first'); plt.savefig('/dev/null', format='png'); plt.ylabel('second')",
    ],
)
def test_saving_after_show_writes_the_scripts_file(box, tmp_path, change):
    code = f"{SHOWN}{change}\nplt.savefig('a.png')"
    run_in_image(["python", "-c", code], tmp_path)
    box.warm(code)
    result = box.run(code)
    assert ([image.name for image in result.images], result.stderr) == (["figure-1.png", "a.png"], "")
    assert result.images[1].data == (tmp_path / "a.png").read_bytes()


@pytest.mark.parametrize(
    "plot",
    [
        "plt.plot([1, 2])",
        "plt.hlines([10, 20], [0, 1], [5, 6]); plt.title('Next')",
        "plt.bar(['a'], [1]); plt.ylim(0, plt.ylim()[1] * 2)",
        "plt.title('Next'); plt.set_cmap('gray'); plt.plot([1, 2])",
        "axes = plt.gca(); axes.set_title('Next'); axes.scatter([1], [2])",
        "import seaborn; seaborn.barplot(x=['a'], y=[1])",
        "import pandas; pandas.Series([1, 2]).plot()",
        "plt.subplot(121); plt.title('Next')",
        "import pickle; plt.plot([1]); pickle.loads(pickle.dumps(plt.gcf())).gca().set_title('copy'); plt.close()",
    ],
)
def test_the_next_plot_after_show_is_a_new_figure(box, plot):
    ending = f"{plot}\nplt.savefig('b.png'); plt.show()"
    box.warm(ending + PLOT)
    first, second = box.run(SHOWN + ending).raise_for_status().images
    assert (255, 0, 0) in colours(first)
    assert (255, 0, 0) not in colours(second)


def test_a_named_figure_can_be_saved_after_show(box):
    code = SHOWN.replace("plt.bar", "plt.figure('loss'); plt.bar") + "plt.figure('loss'); plt.savefig('a.png')"
    assert (255, 0, 0) in colours(box.run(code).images[-1])


def test_a_figure_that_was_changed_and_saved_is_shown_again(box):
    result = box.run(f"{SHOWN}plt.text(0, 1, 'note'); plt.savefig('a.png'); plt.show()")
    assert result.output == "[image: figure-1.png]\n[image: a.png]\n"


def test_a_figure_from_an_earlier_cell_can_be_saved(box):
    with box.session() as session:
        session.run(SHOWN)
        (saved,) = session.run("plt.title('Later'); plt.savefig('a.png')").images
    assert (255, 0, 0) in colours(saved)


def test_an_animation_that_is_saved_after_show_has_its_frames(box):
    code = f"""{PLOT}from matplotlib.animation import FuncAnimation
film = FuncAnimation(plt.figure(), lambda n: (plt.cla(), plt.bar(['a', 'b'], [n + 1, 5], color='red')), frames=3)
plt.show(); film.save('a.gif', writer='pillow')"""
    assert (255, 0, 0) in colours(box.run(code).images[-1])


@pytest.mark.parametrize("ending", ["", "plt.show()"])
def test_a_figure_that_cannot_be_drawn_is_told_of_and_fails_nothing(box, ending):
    result = box.run(f"{PLOT}plt.title(r'$\\nope$'); {ending}\nprint('done')")
    assert (result.status, result.stdout, result.images) == ("ok", "done\n", [])
    assert "A figure could not be drawn" in result.output


@pytest.mark.parametrize(
    ("setting", "mime_type"),
    [
        ("%config InlineBackend.figure_format = 'svg'", "image/svg+xml"),
        ("%config InlineBackend.figure_formats = ['jpeg']", "image/jpeg"),
        ("import matplotlib_inline.backend_inline as b; b.set_matplotlib_formats('svg')", "image/svg+xml"),
    ],
)
def test_the_inline_format_can_be_chosen(box, setting, mime_type):
    result = box.run(f"{setting}\n{SHOWN}")
    assert ([image.mime_type for image in result.images], result.stderr) == ([mime_type], "")


def test_retina_doubles_the_pixels_and_not_the_size(box):
    result = box.run(f"%config InlineBackend.figure_format = 'retina'\n{SHOWN}")
    width = Image.open(io.BytesIO(result.images[0].data)).width
    assert (width > 1000, result.outputs[0]["metadata"]["image/png"]["width"]) == (True, width // 2)


def test_a_child_python_has_glyphs_for_every_script_under_any_theme(box):
    script = f"{PLOT}import seaborn; seaborn.set_theme()\nplt.title('ข้าว दाल ভাত அரிசி ఆహారం ચોખા ਚੌਲ ಅಕ್ಕಿ അരി 米 쌀 🍚 ✅'); plt.savefig('a.png'); plt.savefig('a.pdf')"
    result = box.run("python chart.py", language="bash", files={"chart.py": script})
    assert (result.status, result.output) == ("ok", "")
