"""The stated limits of problem sources."""

MAX_YAML_BYTES = 4 * 2**20
MAX_NESTING = 32
MAX_YAML_VALUES = 10_000_000  # with every alias written out
MAX_PROBLEMS = 1_000_000
MAX_INTEGER = 2**31 - 1
MAX_FILTER = 65_536  # per axis
MAX_NAME_LENGTH = 1000
MAX_EXPR_LENGTH = 1000
MAX_MAPPING_SWEEP = 10_000  # the epilogues or views that one mapping with lists in it stands for
