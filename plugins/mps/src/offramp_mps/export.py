"""Writes a partition as an `.mpsgraphpackage`, for apps in Swift or Objective-C."""

import json
import tempfile
from pathlib import Path
from typing import Any

from offramp.sdk import Delegate, EngineError, OfframpError, Subgraph, Value
from offramp_mps.binding import Frameworks
from offramp_mps.compiler import Executable, compile_graph, shape_of
from offramp_mps.sizing import specialize

# Each platform's constant, and its first release with packages. The default is the newest.
_PLATFORMS = {
    "macOS": ("MPSGraphDeploymentPlatformMacOS", "14.0.0"),
    "iOS": ("MPSGraphDeploymentPlatformIOS", "17.0.0"),
}


def write_package(apple: Frameworks, delegate: Delegate, stem: Path) -> list[Path]:
    """The package, and a JSON file with its argument order, which a package does not record."""
    graph = delegate.graph()
    if any(op.is_dynamic for op in graph.ops):
        raise OfframpError("an .mpsgraphpackage has fixed sizes: lower without dynamic_shapes")
    graph = specialize(graph, {})
    package, order = Path(f"{stem}.mpsgraphpackage"), Path(f"{stem}.json")
    # MPSGraph aborts if it cannot make its directory, so Python makes one there first.
    with tempfile.TemporaryDirectory(dir=stem.parent) as scratch, apple.objc.autorelease_pool():
        executable = compile_graph(apple, apple.device(), graph, {})
        platform, release = _PLATFORMS[delegate.options.package_platform]
        options = apple.graph.MPSGraphExecutableSerializationDescriptor.alloc().init()
        options.setDeploymentPlatform_(getattr(apple.graph, platform))
        options.setMinimumDeploymentTarget_(release)
        fresh = Path(scratch, package.name).absolute()
        url = apple.foundation.NSURL.fileURLWithPath_(str(fresh))
        executable.handle.serializeToMPSGraphPackageAtURL_descriptor_(url, options)
        if not fresh.is_dir():
            raise EngineError(f"MPSGraph did not write {package}")
        if package.exists():
            package.rename(Path(scratch, "replaced"))
        fresh.rename(package)
    order.write_text(json.dumps(_order(graph, executable), indent=2) + "\n")
    return [package, order]


def _order(graph: Subgraph, executable: Executable) -> dict[str, Any]:
    def describe(value: Value) -> dict[str, Any]:
        role: dict[str, Any]
        if value in executable.faults:
            role = {"fault": executable.faults[value]}
        elif value in graph.inputs:
            role = {"input": graph.inputs.index(value)}
        else:
            role = {"output": graph.outputs.index(value)}
        return {**role, "dtype": value.dtype, "shape": shape_of(value)}

    return {
        "inputsArray": [describe(value) for value in executable.feeds],
        "resultsArray": [describe(value) for value in executable.targets],
    }
