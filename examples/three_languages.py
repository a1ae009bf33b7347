"""Cleans a CSV in Bash, aggregates it in pandas, models and plots it in R, and exports the notebook."""

import kernelexec

rows = [
    f"{month};{shop} ;{100 + 12 * month + 7 * (month * len(shop) % 5)}"
    for month in range(1, 13)
    for shop in ("North", "Harbour")
]
export = "\r\n".join(["# Exported by the tills", "month;shop;sales", *rows, "", "13;North;n/a"])

CLEAN = r"""
tr -d '\r' < export.csv | grep -Ev '^#|^$|n/a' | sed 's/ *;/,/g' > sales.csv
wc -l sales.csv
"""
AGGREGATE = """
import pandas as pd
monthly = pd.read_csv("sales.csv").groupby("month", as_index=False).sales.sum()
monthly.to_csv("monthly.csv", index=False)
monthly.head(3)
"""
MODEL = """
library(ggplot2)
monthly <- read.csv("monthly.csv")
round(coef(lm(sales ~ month, monthly)), 1)
ggplot(monthly, aes(month, sales)) + geom_point() + geom_smooth(method = "lm", formula = y ~ x)
"""

with kernelexec.Interpreter() as box, box.session(files={"export.csv": export}) as session:
    for note, language, code in (
        ("Clean", "bash", CLEAN),
        ("Aggregate", "python", AGGREGATE),
        ("Model", "r", MODEL),
    ):
        session.note(f"## {note}")
        print(session.run(code.strip(), language=language).raise_for_status().output)
    print("Saved", session.save_notebook("kernelexec-output/sales.ipynb"))
