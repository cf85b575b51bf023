"""Turns a study file and the command's flags into a checked plan for each task, and its arms' runs."""

import math
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import gymnasium as gym

from sb3_mrm.errors import Location, SettingsError
from sb3_mrm.study import limits
from sb3_mrm.study.entries import ARM_KEYS, KEYS, Entries, as_number, check_name, choose_arm
from sb3_mrm.study.measures import METRICS, RETURNS
from sb3_mrm.study.plan import Arm, Plan, Protocol, as_plain
from sb3_mrm.study.rule_flags import NO_RULE_FLAGS, RuleFlags
from sb3_mrm.study.run import Run
from sb3_mrm.study.tasks import Layer, Task, read_tasks
from sb3_mrm.yaml_files import read_value, read_yaml
from sb3_mrm.zoo.blocks import Block
from sb3_mrm.zoo.launcher import import_packages
from sb3_mrm.zoo.lookup import OUR_YAMLS, find_block, known_algo, known_env

BUFFER_ARMS = {
    "uniform": {"replay_buffer_class": None},
    "prioritized": {"replay_buffer_class": "PrioritizedReplayBuffer"},
    "partitioned": {"replay_buffer_class": "PartitionedReplayBuffer"},
}
PlannedTask = tuple[Plan, dict[str, Run]]  # with each arm's run, still without its seed


def read_study(
    study: str | None,
    flags: dict[str, Any],
    only: list[str] | None,
    device: str,
    rule: RuleFlags = NO_RULE_FLAGS,
    envs: list[str] | None = None,
) -> list[PlannedTask]:
    """Check a whole study, building each arm's model once on each task.

    :param study: a file, the name of an installed study, or ``None`` to compare the three buffers
    :param flags: keys of a study file, given on the command line
    :param only: the arms to keep
    :param device: PyTorch's name for it
    :param rule: for the partitioned one of the three buffers
    :param envs: the tasks to keep or, without a study, the ids of the envs
    """
    if any(rule) and (study is not None or (only and "partitioned" not in map(str.lower, only))):
        raise Location("--rule and --quotas").error(
            "these are for the arm 'partitioned' of a study without a file. In a file, put them in an arm's "
            "replay_buffer_kwargs."
        )
    entries, folder = Entries(Location("the command line")), Path()
    if study is not None:
        path = _find(study)
        typed, location = read_yaml(path)
        folder = path.parent
        entries = Entries(location).with_entries(typed, location, folder)
        entries.values.setdefault("name", path.stem)
    elif envs:
        entries = entries.with_flags({"envs": envs})

    listed = entries.at("arms").mapping(entries.values.get("arms", BUFFER_ARMS))
    if not 0 < len(listed) <= limits.ARMS:
        raise entries.at("arms").error(f"a study has 1 to {limits.ARMS} arms, not {len(listed)}.")
    chosen = [Location("--arms").choose(name, listed, "arm") for name in only or listed]
    kept = [name for name in listed if name in chosen]
    for name in kept:
        check_name(name, entries.at("arms") / name)

    planned: list[PlannedTask] = []
    gif = _filmed_arm(entries, list(listed), kept[-1])
    for task in read_tasks(entries, flags, envs, listed, folder):
        try:
            packages = import_gym_packages(task.entries)
            arms = {name: _read_arm(task, task.layers(name, listed), flags, folder) for name in kept}
            _refuse_unused_flags(task, [arm for arm, _ in arms.values()], flags)
            if any(rule):
                arm, block = arms["partitioned"]
                arms["partitioned"] = arm, rule.applied_to(block)
            planned.append(_plan_task(task, arms, list(listed), None if planned else gif, packages, device))
        except SettingsError as error:
            if not task.name:
                raise
            raise SettingsError(f"task {task.name}: {error}") from error.__cause__
    if (total := sum(len(arm.seeds) for plan, _ in planned for arm in plan.arms)) > limits.RUNS:
        at = entries.with_flags(flags).at("seeds")
        raise at.error(f"a study has at most {limits.RUNS:,} runs, not {total:,}.")
    return planned


def _read_arm(task: Task, layers: list[Layer], flags: dict[str, Any], folder: Path) -> tuple[Entries, Block]:
    """The study's keys as an arm changes them, and the arm's block."""
    entries, overrides = task.entries, []
    for typed, location in layers:
        own = {key: value for key, value in location.mapping(typed).items() if str(key).lower() in ARM_KEYS}
        entries = entries.with_entries(own, location, folder)
        settings = {key: value for key, value in location.mapping(typed).items() if key not in own}
        if shared := [key for key in settings if str(key).lower() in KEYS]:
            raise (location / shared[0]).error(
                "this key is for the whole study, so move it to the top. An arm lists its settings directly."
            )
        overrides.append((settings, location))
    if task.name and entries.at("env") is not task.entries.at("env"):
        raise entries.at("env").error("every arm runs on every env, so list this one under 'envs'.")
    return entries.with_flags({"seeds": flags.get("seeds")}), _overridden(base_block(entries), overrides)


def _refuse_unused_flags(task: Task, arms: list[Entries], flags: dict[str, Any]) -> None:
    for key in ("algo", "env", "conf"):
        if flags.get(key) and all(arm.at(key) is not task.entries.at(key) for arm in arms):
            raise task.entries.at(key).error(
                "every arm sets its own, so this would change nothing; leave it out."
            )


def _plan_task(
    task: Task,
    arms: dict[str, tuple[Entries, Block]],
    listed: list[str],
    gif: str | None,
    packages: list[str],
    device: str,
) -> PlannedTask:
    entries, score_range = task.entries, task.score_range()
    first_arm, (_, first_block) = next(iter(arms.items()))
    protocol = read_protocol(entries, first_block)
    baseline = entries.choice("baseline", listed[0], listed, "arm")
    plan = read_plan(entries, protocol, baseline if baseline in arms else first_arm, gif)
    plan = replace(plan, task=task.name, rivals=_rivals(entries, listed))
    if task.name and plan.metric not in RETURNS:
        raise entries.at("metric").error(f"envs share a scale of returns; use one of: {', '.join(RETURNS)}.")

    runs, first_seed = {}, entries.count("first_seed", 0, limits.SEED, low=0)
    for name, (arm, block) in arms.items():
        seeds = list(range(first_seed, first_seed + arm.count("seeds", 5, limits.SEEDS)))
        run = Run(block, protocol, packages, device, film=name == gif)
        runs[name], _ = run.checked(entries.at("arms") / name)
        plan.arms.append(describe_arm(name, runs[name], seeds, entries))
    envs = {arm.name: arm.env for arm in plan.arms}
    for name, rivals in plan.rivals.items():
        if len({envs[arm] for arm in (name, *rivals) if arm in envs}) > 1:
            raise (entries.at("rivals") / name).error("arms on different envs cannot be compared.")

    if score_range:
        plan = replace(plan, random_return=score_range[0], good_return=score_range[1])
    elif task.name:
        random, threshold = runs[plan.baseline].random_return(), plan.arms[0].threshold
        good = threshold if threshold is not None and threshold > random else None
        plan = replace(plan, random_return=random, good_return=good)
    return plan, runs


def import_gym_packages(entries: Entries) -> list[str]:
    typed = entries.values.get("gym_packages") or []
    packages = [str(name) for name in typed] if isinstance(typed, list) else [str(typed)]
    import_packages(packages, entries.at("gym_packages"))
    return packages


def base_block(entries: Entries) -> Block:
    """The Zoo block for the entries' algorithm and env, with the study's ``hyperparams`` laid over it."""
    if entries.values.get("env") is None:
        raise entries.location.error("name an env, with the key 'env' in a study file or with --env.")
    env = known_env(entries.values["env"], entries.at("env"))
    algo = known_algo(entries.values.get("algo") or _algo_for(env, entries.at("env")), entries.at("algo"))
    conf = entries.values.get("conf")
    from_nothing = "conf" in entries.values and str(conf).lower() == "none"
    block = Block(algo, env) if from_nothing else find_block(algo, env, conf and str(conf))
    return _overridden(block, entries.hyperparams)


def read_protocol(entries: Entries, block: Block) -> Protocol:
    steps, episodes = (entries.count(unit, 0, limits.BUDGET) for unit in ("steps", "episodes"))
    if steps and episodes:
        raise entries.at("episodes").error("give the budget in steps or in episodes, not both.")
    budget = episodes or steps or block.values.get("n_timesteps")
    if not budget:
        raise entries.location.error("give a budget, in 'steps' or 'episodes'.")
    starts = _starts(entries.values.get("eval_starts"), entries.at("eval_starts"))
    protocol = Protocol(
        budget,
        "episodes" if episodes else "steps",
        entries.count("eval_episodes", len(starts) or Protocol.eval_episodes, limits.EVAL_EPISODES),
        entries.count("eval_every", 0, limits.BUDGET, low=0),
        entries.count("curve_episodes", len(starts) or Protocol.curve_episodes, limits.EVAL_EPISODES),
        starts,
        entries.count("eval_max_steps", Protocol.eval_max_steps, limits.BUDGET),
    )
    if protocol.eval_every and budget > protocol.eval_every * limits.EVALUATIONS:
        raise entries.at("eval_every").error(f"a run has at most {limits.EVALUATIONS:,} evaluations.")
    if entries.values.get("curve_episodes") and not protocol.eval_every:
        raise entries.at("curve_episodes").error("set 'eval_every' too, or nothing is evaluated on the way.")
    return protocol


def read_plan(entries: Entries, protocol: Protocol, baseline: str, gif: str | None = None) -> Plan:
    """A plan that has no arms yet."""
    references = {}
    for name, typed in entries.at("references").mapping(entries.values.get("references")).items():
        location = entries.at("references") / name
        check_name(str(name), location)
        references[str(name)] = {
            (location / key).choose(key, METRICS, "metric"): as_number(value, location / key)
            for key, value in (typed if isinstance(typed, dict) else {"final_return": typed}).items()
        }
    return Plan(
        str(
            entries.values.get("name") or ("Study" if "envs" in entries.values else entries.values.get("env"))
        ),
        protocol,
        [],
        baseline,
        entries.choice("metric", Plan.metric, METRICS, "metric"),
        entries.count("window", Plan.window, limits.BUDGET),
        entries.number("success_return") is None,
        references,
        gif,
    )


def describe_arm(name: str, run: Run, seeds: list[int], entries: Entries) -> Arm:
    block = run.block
    success_return = entries.number("success_return", gym.spec(block.env).reward_threshold)
    threshold = entries.number("threshold", success_return)
    if threshold is None and str(entries.values.get("metric")).lower().endswith("_to_threshold"):
        raise entries.at("metric").error(f"{block.env} has no reward threshold; set 'threshold'.")
    settings = as_plain(run.settings)
    return Arm(name, block.algo, block.env, settings, seeds, run.fingerprint, threshold, success_return)


def _rivals(entries: Entries, arms: list[str]) -> dict[str, list[str]]:
    rivals = {}
    for typed, others in entries.at("rivals").mapping(entries.values.get("rivals")).items():
        location = entries.at("rivals") / typed
        name, others = choose_arm(typed, arms, location), others if isinstance(others, list) else [others]
        rivals[name] = [choose_arm(other, arms, location) for other in others]
        if name in rivals[name]:
            raise location.error("an arm cannot be its own rival.")
    return rivals


def _filmed_arm(entries: Entries, arms: list[str], last: str) -> str | None:
    typed = entries.values.get("gif") or "false"
    switch = typed if typed in arms else read_value(str(typed))
    return last if switch is True else entries.choice("gif", "", arms, "arm") if switch else None


def _find(study: str) -> Path:
    if Path(study).is_file() or Path(study).suffix or len(Path(study).parts) > 1:
        return Path(study)
    installed = {path.stem: path for path in sorted((OUR_YAMLS / "studies").glob("[!_]*.yml"))}
    return installed[Location("NAME|FILE").choose(study, installed, "study")]


def _algo_for(env: str, location: Location) -> str:
    try:
        with gym.make(env) as made:
            actions = made.action_space
    except Exception as error:
        raise location.error(f"cannot make {env} to choose an algorithm ({error}); name one.") from error
    return "mrm_dqn" if isinstance(actions, gym.spaces.Discrete) else "sac"


def _overridden(block: Block, layers: list[Layer]) -> Block:
    new = block
    for overrides, location in layers:
        new = new.override(overrides, location)
    if new.locations.get("n_timesteps") is not block.locations.get("n_timesteps"):
        raise new.locations["n_timesteps"].error("all arms share one budget; set 'steps' at the top instead.")
    return new


def _starts(typed: Any, location: Location) -> list[dict[str, Any]]:
    """Every combination of the values listed for each option of ``reset``."""
    options = {
        key: each if isinstance(each, list) else [each] for key, each in location.mapping(typed).items()
    }
    if not 0 < math.prod(map(len, options.values())) <= limits.EVAL_EPISODES:
        raise location.error(f"the lists must give 1 to {limits.EVAL_EPISODES:,} combinations.")
    return [dict(zip(options, values, strict=True)) for values in product(*options.values()) if values]
