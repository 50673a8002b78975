"""Your own Optuna objective, with pruning. Run: python pipelines/own_objective.py"""

import optuna

import fedray


def objective(trial):
    def report(record):
        trial.report(record["val_accuracy"], record["round"])
        return trial.should_prune()

    settings = {"rounds": 10, "local.lr": trial.suggest_float("lr", 1e-3, 0.3, log=True), "tracking.report": False}
    run = fedray.run(settings, on_round=report, quiet=True)
    if run["rounds"] < 10:
        raise optuna.TrialPruned
    return run["val_accuracy"]


study = optuna.create_study(direction="maximize", pruner=optuna.pruners.MedianPruner(3, n_warmup_steps=3))
with fedray.warm():  # One Ray, one pool and one load of the data for all the trials.
    study.optimize(objective, n_trials=8, catch=[fedray.RunError])
print("best", study.best_params, study.best_value)
