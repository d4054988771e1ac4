"""Generates the sample: `python -m kueueui.sample.generator`.

`company` is the cluster's configuration, `traffic` and `incidents` are what is submitted, `simulation` runs that
through the scheduler, and `manifests` writes the objects that Kueue and Kubernetes would.
"""
