import gzip

from kueueui.sample import SAMPLE_PATH
from kueueui.sample.generator.simulation import generate_sample

SAMPLE_PATH.write_bytes(gzip.compress(generate_sample(), mtime=0))
