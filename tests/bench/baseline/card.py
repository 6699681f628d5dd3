from a2a.types import AgentCapabilities, AgentCard, AgentInterface, AgentSkill

card = AgentCard(
    name="Baseline",
    description="Asks a model",
    version="1",
    supported_interfaces=[
        AgentInterface(url="/a2a/v1", protocol_binding="JSONRPC", protocol_version="1.0")
    ],
    capabilities=AgentCapabilities(),
    default_input_modes=["text/plain"],
    default_output_modes=["text/plain"],
    skills=[AgentSkill(id="ask", name="Ask", description="Asks a model", tags=["model"])],
)
