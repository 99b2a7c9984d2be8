"""Parameter types through which a handler receives operations, bound to the request's principal.

The handler's router must authenticate the request, with one of the dependencies in `authentication`.
"""

from typing import Annotated, Any

from fastapi import Depends, Request

from server.operations.context import Operations
from server.operations.incidents import IncidentOperations
from server.operations.jobs import JobOperations
from server.operations.model_registry import ModelOperations
from server.operations.status import StatusOperations


def _inject_operations(operations_class: type[Operations]) -> Any:
    async def bind_operations(request: Request) -> Operations:
        return operations_class(request.app.state.stores, request.state.principal)

    return Depends(bind_operations)


IncidentsDep = Annotated[IncidentOperations, _inject_operations(IncidentOperations)]
JobsDep = Annotated[JobOperations, _inject_operations(JobOperations)]
ModelsDep = Annotated[ModelOperations, _inject_operations(ModelOperations)]
StatusDep = Annotated[StatusOperations, _inject_operations(StatusOperations)]
