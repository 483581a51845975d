"""The stated limits of problem sources."""

MAX_YAML_BYTES = 4 * 2**20
MAX_NESTING = 32
MAX_YAML_VALUES = 10_000_000  # with every alias written out
MAX_PROBLEMS = 1_000_000
MAX_INTEGER = 2**31 - 1
MAX_FILTER = 65_536  # per axis
MAX_NAME_LENGTH = 1000
