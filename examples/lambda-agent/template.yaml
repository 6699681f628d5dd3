AWSTemplateFormatVersion: "2010-09-09"
Transform: AWS::Serverless-2016-10-31
Description: An example agent for a2a-gateway's lambda backend

Resources:
  Agent:
    Type: AWS::Serverless::Function
    Properties:
      FunctionName: !Ref AWS::StackName
      CodeUri: .
      Runtime: python3.13
      Handler: handler.handler
      Timeout: 30

Outputs:
  FunctionArn:
    Description: For the gateway's AgentFunctionArns parameter.
    Value: !GetAtt Agent.Arn
