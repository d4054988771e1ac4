"""The schema of Kueue's own Deployment. It has container arguments, so it is never stored or written to a snapshot."""

from kueueui.cluster.schema.base import ApiObject, ApiStruct, LocalObjectReference


class Container(ApiStruct, frozen=True):
    name: str = ""
    image: str = ""
    command: tuple[str, ...] = ()
    args: tuple[str, ...] = ()


class Volume(ApiStruct, frozen=True):
    config_map: LocalObjectReference = LocalObjectReference()


class PodSpec(ApiStruct, frozen=True):
    containers: tuple[Container, ...] = ()
    volumes: tuple[Volume, ...] = ()


class PodTemplate(ApiStruct, frozen=True):
    spec: PodSpec = PodSpec()


class DeploymentSpec(ApiStruct, frozen=True):
    template: PodTemplate = PodTemplate()


class Deployment(ApiObject, frozen=True):
    spec: DeploymentSpec = DeploymentSpec()
