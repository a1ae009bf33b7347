"""The cells that are timed. Each is a valid script too, so every peer runs the same text."""

import random

PRINT = "print(1)"
PANDAS = """
import pandas as pd
sales = pd.DataFrame({"shop": ["a", "b", "c", "d"] * 250, "units": range(1000)})
sales["value"] = sales.units * 2.5
print(sales.groupby("shop").value.agg(["mean", "max"]))
"""
MATPLOTLIB = """
import matplotlib.pyplot as plt
plt.plot([n * n for n in range(50)])
plt.title("Squares")
plt.savefig("/tmp/plot.png")
"""
SKLEARN = """
from sklearn.datasets import load_wine
from sklearn.model_selection import cross_val_score
from sklearn.tree import DecisionTreeClassifier
print(cross_val_score(DecisionTreeClassifier(random_state=0), *load_wine(return_X_y=True)).mean())
"""
R = "x <- c(4, 7, 13, 16, 22)\nsummary(x)"
GGPLOT = """
library(ggplot2)
p <- ggplot(mtcars, aes(wt, mpg)) + geom_point()
ggsave("/tmp/plot.png", p, width = 7, height = 7, dpi = 120)
"""
DPLYR = """
library(dplyr, warn.conflicts = FALSE)
starwars |> filter(!is.na(mass)) |> group_by(species) |> summarise(n = n(), mass = mean(mass)) |> arrange(desc(n))
"""
PIPELINE = "seq 1000 | sort -rn | head -3"
LONG_BASH = "\n".join(
    f'n=$((n + {line})); echo "line {line}: $n" | cat' if line % 10 == 0 else f"echo {line}" for line in range(1000)
)
CPU_BOUND = """
import time
def work():
    total = 0
    for n in range(10_000_000):
        total += n * n % 7
started = time.perf_counter()
work()
print(time.perf_counter() - started)
"""
MILLION_LINES = "for n in range(1_000_000): print(n)"

# Name, language and code.
FRESH = [
    ("print", "python", PRINT),
    ("pandas", "python", PANDAS),
    ("matplotlib", "python", MATPLOTLIB),
    ("scikit-learn", "python", SKLEARN),
    ("R", "r", R),
    ("ggplot2", "r", GGPLOT),
    ("dplyr", "r", DPLYR),
    ("Bash pipeline", "bash", PIPELINE),
]


def wide(scale):
    """Cells that stress one feature each, at the usual size (1) or ten times it (10)."""
    return {
        f"{scale} MB of output": ("python", f"for _ in range({scale * 10_000}): print('x' * 99)"),
        f"{10 * scale} plots": (
            "python",
            f"import matplotlib.pyplot as plt\nfor n in range({10 * scale}):\n plt.plot([1, n]); plt.savefig(f'{{n}}.png'); plt.close()",
        ),
        f"{1000 * scale:,} files": (
            "python",
            f"for n in range({1000 * scale}): open(f'{{n}}.txt', 'w').write('x')",
        ),
        f"scikit-learn, {2000 * scale:,} rows": (
            "python",
            f"from sklearn import datasets, linear_model\nX, y = datasets.make_classification({2000 * scale}, random_state=0)\n"
            "print(linear_model.LogisticRegression().fit(X, y).score(X, y))",
        ),
        f"dplyr, {100_000 * scale:,} rows": (
            "r",
            f"library(dplyr)\ntibble(k = sample(letters, {100_000 * scale}, TRUE), v = 1) |> count(k, wt = v)",
        ),
    }


def notebook_cells(count):
    start = (
        "import numpy as np, pandas as pd\ntable = pd.DataFrame(np.arange(4000).reshape(-1, 4), columns=list('abcd'))"
    )
    steps = (
        "table.describe()",
        "table.groupby(table.a % {n}).sum().head()",
        "table['e{n}'] = table.a * {n}; print(table.shape)",
    )
    return [start, *(steps[n % 3].format(n=n + 1) for n in range(count - 1))]


def grader_cases():
    """200 small programs with 10 inputs each: the program, and its input."""
    rng = random.Random(0)
    reading = "import sys\nxs = list(map(int, sys.stdin.read().split()))\n"
    programs = [
        "print(sum(x * {k} for x in xs))",
        "print(*sorted(xs, key=lambda x: (x % {k}, x)))",
        "from collections import Counter\nprint(max(Counter(x % {k} for x in xs).values()))",
        "import heapq\nfor x in heapq.nlargest({k}, xs): print(x)",
        "import math, itertools\nprint(math.fsum(itertools.accumulate(xs)) / {k})",
    ]
    return [
        (reading + programs[number % 5].format(k=number + 2), " ".join(str(rng.randrange(10**6)) for _ in range(size)))
        for number in range(200)
        for size in rng.choices(range(1, 500), k=10)
    ]
