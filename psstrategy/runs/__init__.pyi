from .comparator import Comparator as Comparator
from .run import Run as Run
from .verdict import Comparison as Comparison
from .verdict import Verdict as Verdict
