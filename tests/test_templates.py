"""The same cell and files give the script's result, whatever the template has preloaded."""

import pytest
from support import run_in_image

import kernelexec

# A mention is enough to choose the largest template.
LARGEST = {"python": "\n# scipy", "r": "\n# ggplot2"}
PROGRAMS = {"python": ["python", "-B", "job"], "r": ["Rscript", "job"]}
LIBRARIES = "{'numpy', 'pandas', 'matplotlib', 'scipy', 'sklearn', 'seaborn', 'statsmodels', 'PIL'}"
CELLS = {
    "an uploaded module": ("import cycler; print(cycler.gears)", {"cycler.py": "gears = 21"}),
    "an uploaded package": (
        "from dateutil import tz; print(tz.x)",
        {"dateutil/__init__.py": "", "dateutil/tz.py": "x = 1"},
    ),
    "a module that the cell writes": (
        "print('n = 6', file=open('patsy.py', 'w'), flush=True); import patsy; print(patsy.n)",
        {},
    ),
    "a module that the kernel has loaded": (
        "import queue, random; print(queue.x, random.x)",
        {"queue.py": "x = 1", "random.py": "x = 2"},
    ),
    "a module that a library needs": (
        "import matplotlib.pyplot; print('loaded')",
        {"cycler.py": "gears = 21"},
    ),
    "a standard module that a library needs": (
        "import numpy.random; print('loaded')",
        {"secrets.py": "KEY = 1"},
    ),
    "a submodule that was not imported": ("import matplotlib; print(matplotlib.pyplot)", {}),
    "another that was not": (
        "import PIL, statsmodels; print(hasattr(PIL, 'Image'), hasattr(statsmodels, 'api'))",
        {},
    ),
    "nothing is loaded unasked": (f"import sys; print(sorted({LIBRARIES} & set(sys.modules)))", {}),
    "only what an import needs is": (
        f"import sys, pandas; print(sorted({LIBRARIES} & set(sys.modules)))",
        {},
    ),
    "a blocked import": ("import sys; sys.modules['pandas'] = None; import pandas", {}),
    "a spec without an import": (
        "import importlib.util as u, sys; print(u.find_spec('pandas').origin, 'pandas' in sys.modules)",
        {},
    ),
    "a library's data": (
        "import pkgutil; print(len(pkgutil.get_data('matplotlib', 'mpl-data/matplotlibrc')))",
        {},
    ),
    "seaborn's colour maps": (
        "import matplotlib as m; print('rocket' in m.colormaps); import seaborn; print('rocket' in m.colormaps)",
        {},
    ),
    "a matplotlibrc": (
        "import matplotlib.pyplot as plt; print(plt.figure().dpi); plt.close()",
        {"matplotlibrc": "figure.dpi: 33"},
    ),
    "a backend from a variable": (
        "import os; os.environ['MPLBACKEND'] = 'svg'; import matplotlib.pyplot as p; print(type(p.figure().canvas))",
        {},
    ),
    "threads from a variable": (
        "import os; os.environ['OPENBLAS_NUM_THREADS'] = '1'; import numpy, threadpoolctl as t; print({pool['num_threads'] for pool in t.threadpool_info() if pool['user_api'] == 'blas'})",
        {},
    ),
    "options from variables": (
        "import os; os.environ.update(PANDAS_FUTURE_INFER_STRING='0', SKLEARN_ASSUME_FINITE='1')\n"
        "import pandas, sklearn; print(pandas.Series(['a']).dtype, sklearn.get_config()['assume_finite'])",
        {},
    ),
    "a library's variables": (
        "import os; print('KMP_INIT_AT_FORK' in os.environ); import sklearn; print('KMP_INIT_AT_FORK' in os.environ)",
        {},
    ),
    "a library's warning filters": (
        "import warnings; warnings.simplefilter('ignore'); import statsmodels.api\n"
        "from statsmodels.tools.sm_exceptions import ConvergenceWarning as W\n"
        "with warnings.catch_warnings(record=True) as seen: warnings.warn('x', W)\nprint(len(seen))",
        {},
    ),
    "R: nothing is loaded unasked": (
        "cat(intersect(loadedNamespaces(), c('dplyr', 'ggplot2', 'tibble', 'rlang', 'grid')), getOption('dplyr.show_progress', 'unset'))",
        {},
    ),
    "R: only what a package needs is": (
        "invisible(loadNamespace('tidyr')); cat(sort(loadedNamespaces()), getOption('dplyr.show_progress'))",
        {},
    ),
    "R: methods come with their package": (
        "x <- structure(cars, class = c('tbl_df', 'tbl', 'data.frame')); cat(class(x[, 1]), ''); library(tibble); cat(class(x[, 1]))",
        {},
    ),
    "R: a missing package's error": ("cat(deparse(conditionCall(tryCatch(nope::f, error = identity))))", {}),
}


@pytest.fixture(scope="module")
def cold_box():
    with kernelexec.Interpreter(runtime="bubblewrap", spares=0) as interpreter:
        yield interpreter


@pytest.mark.parametrize("name", CELLS)
def test_every_template_gives_the_scripts_result(box, cold_box, tmp_path, name):
    code, files = CELLS[name]
    language = "r" if name.startswith("R:") else "python"
    for path, text in {**files, "job": code}.items():
        (tmp_path / path).parent.mkdir(exist_ok=True)
        (tmp_path / path).write_text(text)
    script = run_in_image(PROGRAMS[language], tmp_path)

    box.warm(LARGEST[language], language=language)
    for interpreter in (box, cold_box):
        result = interpreter.run(code + LARGEST[language], language=language, files=files)
        assert (result.stdout, result.exit_code) == (script.stdout, script.returncode), result.output


@pytest.mark.parametrize(
    "module",
    [
        "numpy",
        "pandas",
        "matplotlib",
        "matplotlib.pyplot",
        "scipy.optimize",
        "seaborn",
        "statsmodels.api",
        "sklearn.metrics",
    ],
)
def test_an_import_brings_the_same_modules_whether_or_not_they_were_preloaded(box, cold_box, module):
    code = f"import sys, {module}; print(*sys.modules) # scipy"
    box.warm(code)
    warm, cold = (set(interpreter.run(code).stdout.split()) for interpreter in (box, cold_box))
    assert module in warm
    assert warm - cold == set()
    # A module that is loaded on the first use of another is put down to whichever library made that use.
    assert cold - warm <= {"_cyutility", "_sysconfigdata__linux_x86_64-linux-gnu", "concurrent.futures.thread"}


def test_uploading_a_file_named_like_every_standard_module_does_not_break_the_kernel(box):
    names = box.run("import sys; print(*sys.stdlib_module_names)").stdout.split()
    files = {f"{name}.py": "raise RuntimeError('shadow')" for name in names}
    with box.session(files=files) as session:
        assert session.run("print(1); [2]").output == "1\n[2]\n"
        assert session.run("1 / 0").error.name == "ZeroDivisionError"


def test_a_library_of_another_version_still_imports(box):
    files = {"packages/PIL/__init__.py": "", "packages/PIL/Image.py": "VERSION = 'other'"}
    code = "import sys; sys.path.insert(0, '/work/packages'); from PIL import Image; print(Image.VERSION)"
    assert box.run(code, files=files).output == "other\n"


@pytest.mark.parametrize(
    ("language", "code", "most"),
    [
        ("python", "print(1)", 650),
        ("python", "import pandas\nprint(pandas.DataFrame({'a': [3, 1]}).sort_values('a').describe())", 1700),
        ("r", "x <- summary(c(1, 2, 4)); print(x)", 1500),
    ],
)
def test_a_kernel_copies_few_of_its_templates_pages(box, language, code, most):
    """A count, and not a time. It goes over these if the trial, or the preparing of a heap, stops working."""
    page_faults = {
        "python": "print(open('/proc/self/stat').read().split()[9])",
        "r": "cat(strsplit(readLines('/proc/self/stat'), ' ')[[1]][[10]])",
    }
    box.warm(code, language=language)
    result = box.run(f"{code}\n{page_faults[language]}", language=language)
    assert int(result.stdout.split()[-1]) < most


def test_a_preloaded_function_can_be_traced_and_given_other_code(box):
    code = """
import pandas, sys
lines = []
def trace(frame, event, _):
    if frame.f_code is pandas.DataFrame.head.__code__:
        lines.append(event)
        return trace
sys.settrace(trace)
pandas.DataFrame({'a': [1]}).head()
sys.settrace(None)
pandas.DataFrame.sort_values.__code__ = (lambda self: 'replaced').__code__
print(lines[0], 'line' in lines, lines[-1], pandas.DataFrame().sort_values())
"""
    box.warm(code)
    assert box.run(code).output == "call True return replaced\n"


def test_changing_a_copy_of_one_of_rs_own_values_leaves_it_alone(box):
    code = "x <- letters; x[1] <- 'z'; f <- sd; body(f) <- 1; cat(x[1], letters[1], f(1:3), sd(c(1, 1)))"
    box.warm(code, language="r")
    assert box.run(code, language="r").output == "z a 1 0"


def test_dropping_a_list_of_the_templates_frees_what_the_cell_put_in_it(box):
    code = """
import gzip, logging
logging.basicConfig(stream=gzip.open('log.gz', 'wt'))
logging.warning('kept')
logging.root.handlers = []
print(gzip.open('log.gz', 'rt').read(), end='')
"""
    box.warm(code)
    assert box.run(code).output == "WARNING:root:kept\n"
