"""Maximum input sizes. A larger input is rejected before it is decoded."""

MAX_POLICY_BYTES = 1 << 20
MAX_POLICY_VALUES = 100_000  # counted with every alias expanded
MAX_POLICY_DEPTH = 20
MAX_CONFIG_BYTES = 4 << 20
MAX_REPORT_BYTES = 1 << 30
MAX_IMAGE_PIXELS = 64_000_000
MAX_IMAGE_VALUES = 4 * MAX_IMAGE_PIXELS  # pixels times channels
MAX_CLASSES = 4096
MAX_QUERIES = 10_000_000
MAX_FACTORY_SAMPLES = 100_000  # an iterable data set may be infinite
