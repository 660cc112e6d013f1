"""`segment_node`: the lifecycle node that labels `points` and publishes the outputs."""

import os

# First: the PyPI wheels restart the interpreter when rclpy is imported.
import rclpy
from lifecycle_msgs.srv import ChangeState
from rcl_interfaces.msg import SetParametersResult
from rclpy.executors import SingleThreadedExecutor
from rclpy.lifecycle import LifecycleNode, LifecycleState, TransitionCallbackReturn
from rclpy.parameter import Parameter
from std_srvs.srv import Trigger

from lidarseg_ros.errors import LidarsegError
from lidarseg_ros.outputs.topics import NODE_NAME
from lidarseg_ros.ros.dds import get_profile_variables, get_udp_buffer_limit
from lidarseg_ros.ros.diagnostics import Diagnostics, StatusReport
from lidarseg_ros.ros.node_runner import forward_logs, run_node
from lidarseg_ros.ros.parameters import declare_settings, update_settings
from lidarseg_ros.ros.pipeline import Pipeline
from lidarseg_ros.runtime.allocator import configure_allocator
from lidarseg_ros.settings import NodeSettings

_SUCCESS, _FAILURE = TransitionCallbackReturn.SUCCESS, TransitionCallbackReturn.FAILURE


class SegmentNode(LifecycleNode):
    """Configuring loads the model and warms up. Only an active node subscribes."""

    def __init__(self) -> None:
        super().__init__(NODE_NAME)
        forward_logs(self)
        self._settings = declare_settings(self, NodeSettings)
        self._pipeline: Pipeline | None = None
        self._failure: Exception | None = None
        self.add_on_set_parameters_callback(self._on_parameters)
        self.create_service(Trigger, "~/reset", self._on_reset)
        self._change_state = self._service_change_state.callback
        self._service_change_state.callback = self._on_change_state
        self._diagnostics = Diagnostics(self, self._get_report)

    def spin(self) -> None:
        executor = SingleThreadedExecutor()
        executor.add_node(self)
        if self._settings.autostart:
            self.trigger_configure()
            if self._failure:
                raise self._failure
            self.trigger_activate()
        try:
            while rclpy.ok():
                executor.spin_once(timeout_sec=0.2)
        finally:
            self._diagnostics.publish()  # so that the last faults reach the log
            self.on_cleanup(None)

    def on_configure(self, state: LifecycleState) -> TransitionCallbackReturn:
        try:
            self._pipeline, self._failure = Pipeline(self, self._settings), None
        except Exception as error:  # rclpy would discard it without logging
            self._failure = error
        return _FAILURE if self._failure else _SUCCESS

    def on_activate(self, state: LifecycleState) -> TransitionCallbackReturn:
        assert self._pipeline
        self._pipeline.start()
        return _SUCCESS

    def on_deactivate(self, state: LifecycleState) -> TransitionCallbackReturn:
        assert self._pipeline
        self._pipeline.stop()
        return _SUCCESS

    def on_cleanup(self, state: LifecycleState | None) -> TransitionCallbackReturn:
        if self._pipeline:
            self._pipeline.close()
        self._pipeline = None
        return _SUCCESS

    on_shutdown = on_error = on_cleanup

    def _on_change_state(
        self, request: ChangeState.Request, response: ChangeState.Response
    ) -> ChangeState.Response:
        """Rejects an invalid transition, for which rclpy before Kilted raises and never replies."""
        requested = request.transition.label or request.transition.id
        transitions = self._state_machine.available_transitions
        if any(requested in (transition_id, label) for transition_id, label, *_ in transitions):
            return self._change_state(request, response)
        state = self._state_machine.current_state[1]
        self.get_logger().warning(f"Transition {requested!r} is invalid in state {state!r}")
        response.success = False
        return response

    def _on_parameters(self, parameters: list[Parameter]) -> SetParametersResult:
        try:
            settings = update_settings(self._settings, parameters)
            if self._pipeline:
                self._pipeline.apply_settings(settings)
        except LidarsegError as error:
            return SetParametersResult(successful=False, reason=str(error))
        self._settings = settings
        return SetParametersResult(successful=True)

    def _on_reset(self, _: Trigger.Request, response: Trigger.Response) -> Trigger.Response:
        if self._pipeline:
            self._pipeline.reset()
        response.success, response.message = True, "The temporal state is reset"
        self.get_logger().info(response.message)
        return response

    def _get_report(self) -> StatusReport:
        if self._pipeline:
            return (
                "Labelling" if self._pipeline.active else "Inactive",
                *self._pipeline.get_report(),
            )
        return "Unconfigured", [f"Not configured: {self._failure}"] if self._failure else [], {}


def main() -> None:
    configure_allocator()
    os.environ.update(get_profile_variables(os.environ, get_udp_buffer_limit()))
    run_node(SegmentNode, SegmentNode.spin)


if __name__ == "__main__":
    main()
