"""The least time that any schedule of a task could take on a CPU."""

from tilewright.compiler.building import schedule_task
from tilewright.ir.prim import Stage
from tilewright.schedule.knobs import ALGORITHM, Space
from tilewright.schedule.plan import Schedule
from tilewright.schedule.strain import points
from tilewright.settings import Settings
from tilewright.tasks import Task
from tilewright.tuner.peaks import Peaks

NEAR_ROOFLINE = 1.05


def fewest_flops(task: Task, settings: Settings) -> int:
    """In the heaviest stage, under the thriftiest algorithm. Any step costs what an FMA does."""
    space = Space(settings)
    task.rule.apply(task.func, space)

    def heaviest(algorithm: object) -> int:
        schedule = schedule_task(task, {ALGORITHM: str(algorithm)}, settings)
        assert isinstance(schedule, Schedule)
        stages = (nest.stage for root in schedule.nests for nest in root.walk())
        return max((points(stage) for stage in stages if isinstance(stage, Stage)), default=0)

    return 2 * min(map(heaviest, space.options.get(ALGORITHM, [None])))


def least_seconds(flops: int, cold_bytes: int, peaks: Peaks) -> float:
    return max(flops / peaks.flops, cold_bytes / peaks.bytes)
