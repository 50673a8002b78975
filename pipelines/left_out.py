"""Whom each schedule neglects. Run after the comparison: python pipelines/left_out.py runs/stragglers"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd

import fedray

output = Path(sys.argv[1])
rows = []
for _, same_devices in pd.read_csv(output / "runs.csv").groupby("seed"):
    runs = {row.method: fedray.Run(output / row.folder) for row in same_devices.itertuples()}
    accepted = {method: run.events.query("status == 'accepted'") for method, run in runs.items()}
    jobs = pd.concat(accepted.values())
    seconds = (jobs["finished"] - jobs["started"]).groupby(jobs["client"]).mean()
    for method, events in accepted.items():
        images = pd.read_json(runs[method].folder / "class_counts.json")
        weights = events.groupby("client")["weight"].sum().reindex(images.index, fill_value=0) / events["weight"].sum()
        heard = weights @ images.div(images.sum(axis=1), axis=0) / (images.sum() / images.sum().sum())
        rows.append(
            {
                "method": method,
                "updates": len(events),
                "clients never heard": (weights == 0).sum(),
                "weight of the slower half": weights[seconds.index[seconds > seconds.median()]].sum(),
                "least heard class, against its share": heard.min(),
                "worst class's recall": np.min(list(runs[method].details["test_recall"].values())),
            }
        )
print(pd.DataFrame(rows).groupby("method", sort=False).mean().round(2).to_string())
