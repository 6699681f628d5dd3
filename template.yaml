AWSTemplateFormatVersion: "2010-09-09"
Transform: AWS::Serverless-2016-10-31
Description: a2a-gateway, a serverless A2A front door for AI agents

Parameters:
  Architecture:
    Type: String
    Default: x86_64
    AllowedValues: [x86_64, arm64]
    Description: Give `sam build` and `sam deploy` the same value.
  AgentFunctionArns:
    Type: CommaDelimitedList
    Default: ""
    AllowedPattern: ^(arn:[a-z-]+:lambda:.+:function:.+)?$
    Description: The functions that agents with the lambda backend may invoke.
  AgentResourceArns:
    Type: CommaDelimitedList
    Default: ""
    AllowedPattern: ^(arn:[a-z-]+:(bedrock|bedrock-agentcore|execute-api|lambda):.+)?$
    ConstraintDescription: must be ARNs of bedrock, bedrock-agentcore, execute-api or lambda
    Description: The models, runtimes, APIs and function URLs that agents with auth.aws may call.
  AlarmEmail:
    Type: String
    Default: ""
    Description: An address for alarms and waiting approvals.
  KmsKeyArn:
    Type: String
    Default: ""
    AllowedPattern: ^(arn:[a-z-]+:kms:.+:key/.+)?$
    ConstraintDescription: must be the ARN of a key, not an alias
    Description: A customer key for new secrets, in place of the AWS managed one.
  LogRetentionDays:
    Type: Number
    Default: 30
    AllowedValues: [1, 3, 5, 7, 14, 30, 60, 90, 120, 150, 180, 365, 400, 545, 731, 1096, 1827, 3653]
  ThrottleRate:
    Type: Number
    Default: 100
    MinValue: 1
    Description: Requests a second from all callers together, with or without a token.
  ThrottleBurst:
    Type: Number
    Default: 200
    MinValue: 1
  DomainName:
    Type: String
    Default: ""
    Description: A custom domain, which puts the Agent Card at the root of a host.
  CertificateArn:
    Type: String
    Default: ""
    Description: The domain's ACM certificate, in this region.
  HostedZoneId:
    Type: String
    Default: ""
    Description: A Route 53 zone to put the domain's record in.
  SubnetIds:
    Type: CommaDelimitedList
    Default: ""
    Description: Private subnets for the worker, to reach agents in a VPC.
  SecurityGroupIds:
    Type: CommaDelimitedList
    Default: ""
    Description: The worker's security groups in that VPC.
  CaBundle:
    Type: String
    Default: ""
    AllowedPattern: ^(/.+)?$
    ConstraintDescription: must be an absolute path inside the functions
    Description: A PEM file with every root that the functions trust, such as /opt/ca-bundle.pem.
  CaLayerArn:
    Type: String
    Default: ""
    AllowedPattern: ^(arn:[a-z-]+:lambda:.+:layer:.+:[0-9]+)?$
    ConstraintDescription: must be the ARN of a layer, with its version
    Description: A layer that puts the CaBundle under /opt.
  OtlpEndpoint:
    Type: String
    Default: ""
    AllowedPattern: ^(https?://.+)?$
    ConstraintDescription: must be a URL that starts with https://
    Description: A receiver of traces over OTLP/HTTP, without /v1/traces.
  OtlpHeaders:
    Type: String
    Default: ""
    NoEcho: true
    Description: Headers for that receiver, as in api-key=KEY,other=VALUE.

Rules:
  DomainNeedsCertificate:
    RuleCondition: !Not [!Equals [!Ref DomainName, ""]]
    Assertions:
      - Assert: !Not [!Equals [!Ref CertificateArn, ""]]
        AssertDescription: DomainName needs CertificateArn.
  SubnetsNeedSecurityGroups:
    RuleCondition: !Not [{"Fn::EachMemberEquals": [!Ref SubnetIds, ""]}]
    Assertions:
      - Assert: !Not [{"Fn::EachMemberEquals": [!Ref SecurityGroupIds, ""]}]
        AssertDescription: SubnetIds needs SecurityGroupIds.

Conditions:
  HasAgentFunctions: !Not [!Equals [!Join ["", !Ref AgentFunctionArns], ""]]
  HasAgentResources: !Not [!Equals [!Join ["", !Ref AgentResourceArns], ""]]
  HasEmail: !Not [!Equals [!Ref AlarmEmail, ""]]
  HasKey: !Not [!Equals [!Ref KmsKeyArn, ""]]
  HasDomain: !Not [!Equals [!Ref DomainName, ""]]
  HasZone: !And [!Condition HasDomain, !Not [!Equals [!Ref HostedZoneId, ""]]]
  HasVpc: !Not [!Equals [!Join ["", !Ref SubnetIds], ""]]
  HasCaBundle: !Not [!Equals [!Ref CaBundle, ""]]
  HasCaLayer: !Not [!Equals [!Ref CaLayerArn, ""]]
  HasTraces: !Not [!Equals [!Ref OtlpEndpoint, ""]]

Globals:
  Function:
    Runtime: provided.al2023
    Handler: bootstrap
    Architectures: [!Ref Architecture]
    Layers:
      - !If [HasCaLayer, !Ref CaLayerArn, !Ref AWS::NoValue]
    Environment:
      Variables:
        A2A_GATEWAY_STACK: !Ref AWS::StackName
        # The first is for calls to AWS, the second for agents and webhooks.
        AWS_CA_BUNDLE: !If [HasCaBundle, !Ref CaBundle, !Ref AWS::NoValue]
        SSL_CERT_FILE: !If [HasCaBundle, !Ref CaBundle, !Ref AWS::NoValue]

Resources:
  # shared/aws/src/dynamo/schema.rs makes the same table locally. shared/engine/src/store/keys.rs
  # has the key prefixes that the roles below name. docs/deploy.md imports a table that has lost its
  # stack with a copy of this resource, up to the first empty line.
  Table:
    Type: AWS::DynamoDB::Table
    DeletionPolicy: RetainExceptOnCreate
    UpdateReplacePolicy: Retain
    Properties:
      TableName: !Ref AWS::StackName
      BillingMode: PAY_PER_REQUEST
      PointInTimeRecoverySpecification: {PointInTimeRecoveryEnabled: true}
      TimeToLiveSpecification: {AttributeName: ttl, Enabled: true}
      AttributeDefinitions:
        - {AttributeName: pk, AttributeType: S}
        - {AttributeName: sk, AttributeType: S}
        - {AttributeName: dueShard, AttributeType: S}
        - {AttributeName: dueAt, AttributeType: "N"}
        - {AttributeName: listOwner, AttributeType: S}
        - {AttributeName: listOrder, AttributeType: S}
      KeySchema:
        - {AttributeName: pk, KeyType: HASH}
        - {AttributeName: sk, KeyType: RANGE}
      GlobalSecondaryIndexes:
        - IndexName: due
          KeySchema:
            - {AttributeName: dueShard, KeyType: HASH}
            - {AttributeName: dueAt, KeyType: RANGE}
          Projection: {ProjectionType: KEYS_ONLY}
        - IndexName: list
          KeySchema:
            - {AttributeName: listOwner, KeyType: HASH}
            - {AttributeName: listOrder, KeyType: RANGE}
          Projection:
            ProjectionType: INCLUDE
            NonKeyAttributes: [listState, listContext, listAgent, listUntil]

  Api:
    Type: AWS::Serverless::Api
    Properties:
      Name: !Ref AWS::StackName
      StageName: v1
      # Without this, SAM adds a second stage, "Stage", that has no throttle.
      OpenApiVersion: 3.0.1
      # An edge endpoint cuts a stream after 30 s of silence.
      EndpointConfiguration: {Type: REGIONAL}
      MethodSettings:
        - ResourcePath: /*
          HttpMethod: "*"
          ThrottlingRateLimit: !Ref ThrottleRate
          ThrottlingBurstLimit: !Ref ThrottleBurst
      GatewayResponses:
        # API Gateway's answer to an unknown path, which otherwise reads as a refused token.
        MISSING_AUTHENTICATION_TOKEN:
          StatusCode: "404"
          ResponseTemplates:
            application/json: '{"error":{"code":404,"message":"Not found"}}'

  Domain:
    Type: AWS::ApiGateway::DomainName
    Condition: HasDomain
    Properties:
      DomainName: !Ref DomainName
      RegionalCertificateArn: !Ref CertificateArn
      EndpointConfiguration: {Types: [REGIONAL]}
      SecurityPolicy: TLS_1_2

  DomainMapping:
    Type: AWS::ApiGateway::BasePathMapping
    Condition: HasDomain
    Properties:
      DomainName: !Ref Domain
      RestApiId: !Ref Api
      Stage: !Ref Api.Stage

  DomainRecord:
    Type: AWS::Route53::RecordSet
    Condition: HasZone
    Properties:
      HostedZoneId: !Ref HostedZoneId
      Name: !Ref DomainName
      Type: A
      AliasTarget:
        DNSName: !GetAtt Domain.RegionalDomainName
        HostedZoneId: !GetAtt Domain.RegionalHostedZoneId

  AgentCard:
    Type: AWS::Serverless::Function
    Metadata:
      BuildMethod: rust-cargolambda
      BuildProperties: {Binary: agent-card}
    Properties:
      FunctionName: !Sub ${AWS::StackName}-agent-card
      Description: Serves the public Agent Cards
      CodeUri: .
      MemorySize: 128
      Timeout: 10
      Role: !GetAtt AgentCardRole.Arn
      LoggingConfig: {LogGroup: !Ref AgentCardLogs}
      Events:
        GetRoot:
          Type: Api
          Properties: {RestApiId: !Ref Api, Method: get, Path: "/.well-known/{file}"}
        HeadRoot:
          Type: Api
          Properties: {RestApiId: !Ref Api, Method: head, Path: "/.well-known/{file}"}
        OptionsRoot:
          Type: Api
          Properties: {RestApiId: !Ref Api, Method: options, Path: "/.well-known/{file}"}
        GetAgent:
          Type: Api
          Properties: {RestApiId: !Ref Api, Method: get, Path: "/agents/{id}/.well-known/{file}"}
        HeadAgent:
          Type: Api
          Properties: {RestApiId: !Ref Api, Method: head, Path: "/agents/{id}/.well-known/{file}"}
        OptionsAgent:
          Type: Api
          Properties: {RestApiId: !Ref Api, Method: options, Path: "/agents/{id}/.well-known/{file}"}
        GetTenant:
          Type: Api
          Properties: {RestApiId: !Ref Api, Method: get, Path: "/t/{tenant}/.well-known/{file}"}
        HeadTenant:
          Type: Api
          Properties: {RestApiId: !Ref Api, Method: head, Path: "/t/{tenant}/.well-known/{file}"}
        OptionsTenant:
          Type: Api
          Properties: {RestApiId: !Ref Api, Method: options, Path: "/t/{tenant}/.well-known/{file}"}
        GetTenantAgent:
          Type: Api
          Properties: {RestApiId: !Ref Api, Method: get, Path: "/t/{tenant}/agents/{id}/.well-known/{file}"}
        HeadTenantAgent:
          Type: Api
          Properties: {RestApiId: !Ref Api, Method: head, Path: "/t/{tenant}/agents/{id}/.well-known/{file}"}
        OptionsTenantAgent:
          Type: Api
          Properties: {RestApiId: !Ref Api, Method: options, Path: "/t/{tenant}/agents/{id}/.well-known/{file}"}

  AgentCardLogs:
    Type: AWS::Logs::LogGroup
    Properties:
      LogGroupName: !Sub /aws/lambda/${AWS::StackName}-agent-card
      RetentionInDays: !Ref LogRetentionDays

  AgentCardRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - {Effect: Allow, Action: "sts:AssumeRole", Principal: {Service: lambda.amazonaws.com}}
      Policies:
        - PolicyName: agent-card
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action: ["logs:CreateLogStream", "logs:PutLogEvents"]
                Resource: !GetAtt AgentCardLogs.Arn
              - Effect: Allow
                Action: dynamodb:GetItem
                Resource: !GetAtt Table.Arn
                Condition:
                  ForAllValues:StringLike:
                    dynamodb:LeadingKeys: [config, cards/*]

  Ingress:
    Type: AWS::Serverless::Function
    Metadata:
      BuildMethod: rust-cargolambda
      BuildProperties: {Binary: ingress}
    Properties:
      FunctionName: !Sub ${AWS::StackName}-ingress
      Description: Serves the A2A endpoint and approvers' links
      CodeUri: .
      MemorySize: 128
      Timeout: 900
      Role: !GetAtt IngressRole.Arn
      LoggingConfig: {LogGroup: !Ref IngressLogs}
      Environment:
        Variables:
          OTEL_EXPORTER_OTLP_ENDPOINT: !If [HasTraces, !Ref OtlpEndpoint, !Ref AWS::NoValue]
          OTEL_EXPORTER_OTLP_HEADERS: !If [HasTraces, !Ref OtlpHeaders, !Ref AWS::NoValue]
      # {proxy+}, because `tasks/{id}:cancel` is no valid resource name. SAM takes any other
      # transfer mode than RESPONSE_STREAM, even STREAM, to mean buffered.
      Events:
        Root:
          Type: Api
          Properties:
            RestApiId: !Ref Api
            Method: any
            Path: /a2a/{proxy+}
            ResponseTransferMode: RESPONSE_STREAM
            TimeoutInMillis: 900000
        Agent:
          Type: Api
          Properties:
            RestApiId: !Ref Api
            Method: any
            Path: /agents/{id}/a2a/{proxy+}
            ResponseTransferMode: RESPONSE_STREAM
            TimeoutInMillis: 900000
        Tenant:
          Type: Api
          Properties:
            RestApiId: !Ref Api
            Method: any
            Path: /t/{tenant}/a2a/{proxy+}
            ResponseTransferMode: RESPONSE_STREAM
            TimeoutInMillis: 900000
        TenantAgent:
          Type: Api
          Properties:
            RestApiId: !Ref Api
            Method: any
            Path: /t/{tenant}/agents/{id}/a2a/{proxy+}
            ResponseTransferMode: RESPONSE_STREAM
            TimeoutInMillis: 900000

  IngressLogs:
    Type: AWS::Logs::LogGroup
    Properties:
      LogGroupName: !Sub /aws/lambda/${AWS::StackName}-ingress
      RetentionInDays: !Ref LogRetentionDays

  IngressRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - {Effect: Allow, Action: "sts:AssumeRole", Principal: {Service: lambda.amazonaws.com}}
      Policies:
        - PolicyName: ingress
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action: ["logs:CreateLogStream", "logs:PutLogEvents"]
                Resource: !GetAtt IngressLogs.Arn
              - Effect: Allow
                Action: dynamodb:GetItem
                Resource: !GetAtt Table.Arn
                Condition:
                  ForAllValues:StringLike:
                    dynamodb:LeadingKeys: [config, peers/*, tokens/*, issuers/*, task/*, context/*, agent/*, sent/*]
              - Effect: Allow
                Action: dynamodb:Query
                Resource: !GetAtt Table.Arn
                Condition:
                  ForAllValues:StringLike:
                    dynamodb:LeadingKeys: [peers/*, retired/*, task/*, context/*, agent/*, usage/*]
              - Effect: Allow
                Action: dynamodb:Query
                Resource: !Sub ${Table.Arn}/index/list
              # One list for both, since a transaction mixes them and a put can destroy as much.
              - Effect: Allow
                Action: ["dynamodb:PutItem", "dynamodb:DeleteItem"]
                Resource: !GetAtt Table.Arn
                Condition:
                  ForAllValues:StringLike:
                    dynamodb:LeadingKeys: [tokens/*, task/*, context/*, agent/*, sent/*, usage/*]
              # The audit is only added to, in a transaction with the rest. A put could replace a
              # record, but not without its random key, which no function may read.
              - Effect: Allow
                Action: dynamodb:PutItem
                Resource: !GetAtt Table.Arn
                Condition:
                  ForAllValues:StringLike:
                    dynamodb:LeadingKeys: [tokens/*, task/*, context/*, agent/*, sent/*, usage/*, audit/*]
              - Effect: Allow
                Action: dynamodb:UpdateItem
                Resource: !GetAtt Table.Arn
                Condition:
                  ForAllValues:StringLike:
                    dynamodb:LeadingKeys: [rate/*, waits/*]
              - Effect: Allow
                Action: secretsmanager:GetSecretValue
                Resource: !Sub arn:${AWS::Partition}:secretsmanager:${AWS::Region}:${AWS::AccountId}:secret:${AWS::StackName}/*/peers/*
              # Neither takes a resource. A batch still needs GetSecretValue on each secret, and a
              # random password is the call that opens the connection during init.
              - Effect: Allow
                Action: ["secretsmanager:BatchGetSecretValue", "secretsmanager:GetRandomPassword"]
                Resource: "*"
              # By name: the worker refers to the API, which refers to ingress.
              - Effect: Allow
                Action: lambda:InvokeFunction
                Resource: !Sub arn:${AWS::Partition}:lambda:${AWS::Region}:${AWS::AccountId}:function:${AWS::StackName}-worker
              - !If
                - HasKey
                - Effect: Allow
                  Action: kms:Decrypt
                  Resource: !Ref KmsKeyArn
                  Condition:
                    StringEquals:
                      kms:ViaService: !Sub secretsmanager.${AWS::Region}.amazonaws.com
                - !Ref AWS::NoValue

  Worker:
    Type: AWS::Serverless::Function
    Metadata:
      BuildMethod: rust-cargolambda
      BuildProperties: {Binary: worker}
    Properties:
      FunctionName: !Sub ${AWS::StackName}-worker
      Description: Runs tasks on their backends, calls webhooks and fetches issuers' keys
      CodeUri: .
      MemorySize: 128
      Timeout: 900
      Role: !GetAtt WorkerRole.Arn
      LoggingConfig: {LogGroup: !Ref WorkerLogs}
      # Queued turns and hand-overs chain invocations. The worker caps them itself.
      RecursiveLoop: Allow
      # The sweeper repeats a lost wake-up sooner than Lambda would.
      EventInvokeConfig: {MaximumRetryAttempts: 0, MaximumEventAgeInSeconds: 300}
      VpcConfig: !If
        - HasVpc
        - {SubnetIds: !Ref SubnetIds, SecurityGroupIds: !Ref SecurityGroupIds}
        - !Ref AWS::NoValue
      # The command line learns about the stack from these too.
      Environment:
        Variables:
          A2A_GATEWAY_FORMAT: "5"
          A2A_GATEWAY_TOPIC_ARN: !Ref Notices
          A2A_GATEWAY_KMS_KEY: !Ref KmsKeyArn
          A2A_GATEWAY_AGENT_FUNCTIONS: !Join [",", !Ref AgentFunctionArns]
          A2A_GATEWAY_AGENT_RESOURCES: !Join [",", !Ref AgentResourceArns]
          OTEL_EXPORTER_OTLP_ENDPOINT: !If [HasTraces, !Ref OtlpEndpoint, !Ref AWS::NoValue]
          OTEL_EXPORTER_OTLP_HEADERS: !If [HasTraces, !Ref OtlpHeaders, !Ref AWS::NoValue]
          A2A_GATEWAY_URL: !If
            - HasDomain
            - !Sub https://${DomainName}/
            - !Sub https://${Api}.execute-api.${AWS::Region}.${AWS::URLSuffix}/v1/

  WorkerLogs:
    Type: AWS::Logs::LogGroup
    Properties:
      LogGroupName: !Sub /aws/lambda/${AWS::StackName}-worker
      RetentionInDays: !Ref LogRetentionDays

  WorkerRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - {Effect: Allow, Action: "sts:AssumeRole", Principal: {Service: lambda.amazonaws.com}}
      ManagedPolicyArns: !If
        - HasVpc
        - [!Sub "arn:${AWS::Partition}:iam::aws:policy/service-role/AWSLambdaVPCAccessExecutionRole"]
        - !Ref AWS::NoValue
      Policies:
        - PolicyName: worker
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action: ["logs:CreateLogStream", "logs:PutLogEvents"]
                Resource: !GetAtt WorkerLogs.Arn
              - Effect: Allow
                Action: dynamodb:GetItem
                Resource: !GetAtt Table.Arn
                Condition:
                  ForAllValues:StringLike:
                    dynamodb:LeadingKeys: [config, peers/*, issuers/*, task/*, context/*, agent/*]
              - Effect: Allow
                Action: dynamodb:Query
                Resource: !GetAtt Table.Arn
                Condition:
                  ForAllValues:StringLike:
                    dynamodb:LeadingKeys: [retired/*, task/*, context/*, agent/*, history/*]
              - Effect: Allow
                Action: ["dynamodb:PutItem", "dynamodb:DeleteItem"]
                Resource: !GetAtt Table.Arn
                Condition:
                  ForAllValues:StringLike:
                    dynamodb:LeadingKeys: [issuers/*, task/*, context/*, agent/*, history/*, usage/*]
              - Effect: Allow
                Action: dynamodb:PutItem
                Resource: !GetAtt Table.Arn
                Condition:
                  ForAllValues:StringLike:
                    dynamodb:LeadingKeys: [issuers/*, task/*, context/*, agent/*, history/*, usage/*, audit/*]
              - Effect: Allow
                Action: secretsmanager:GetSecretValue
                Resource: !Sub arn:${AWS::Partition}:secretsmanager:${AWS::Region}:${AWS::AccountId}:secret:${AWS::StackName}/*/keys/*
              - Effect: Allow
                Action: secretsmanager:GetRandomPassword
                Resource: "*"
              - Effect: Allow
                Action: sns:Publish
                Resource: !Ref Notices
              - Effect: Allow
                Action: lambda:InvokeFunction
                Resource: !Sub arn:${AWS::Partition}:lambda:${AWS::Region}:${AWS::AccountId}:function:${AWS::StackName}-worker
              - !If
                - HasAgentFunctions
                - Effect: Allow
                  Action: lambda:InvokeFunction
                  Resource: !Ref AgentFunctionArns
                - !Ref AWS::NoValue
              - !If
                - HasAgentResources
                - Effect: Allow
                  Action:
                    - bedrock:InvokeModel
                    - bedrock:InvokeModelWithResponseStream
                    - bedrock-agentcore:InvokeAgentRuntime
                    - execute-api:Invoke
                    - lambda:InvokeFunctionUrl
                  Resource: !Ref AgentResourceArns
                - !Ref AWS::NoValue
              # A function URL needs this too. It allows no direct invoke.
              - !If
                - HasAgentResources
                - Effect: Allow
                  Action: lambda:InvokeFunction
                  Resource: !Ref AgentResourceArns
                  Condition:
                    Bool: {"lambda:InvokedViaFunctionUrl": "true"}
                - !Ref AWS::NoValue
              - !If
                - HasKey
                - Effect: Allow
                  Action: kms:Decrypt
                  Resource: !Ref KmsKeyArn
                  Condition:
                    StringEquals:
                      kms:ViaService: !Sub secretsmanager.${AWS::Region}.amazonaws.com
                - !Ref AWS::NoValue

  Sweeper:
    Type: AWS::Serverless::Function
    Metadata:
      BuildMethod: rust-cargolambda
      BuildProperties: {Binary: sweeper}
    Properties:
      FunctionName: !Sub ${AWS::StackName}-sweeper
      Description: Wakes the worker for overdue work
      CodeUri: .
      MemorySize: 128
      Timeout: 55
      Role: !GetAtt SweeperRole.Arn
      LoggingConfig: {LogGroup: !Ref SweeperLogs}
      EventInvokeConfig: {MaximumRetryAttempts: 0, MaximumEventAgeInSeconds: 60}
      Events:
        EachMinute:
          Type: Schedule
          Properties: {Schedule: rate(1 minute)}

  SweeperLogs:
    Type: AWS::Logs::LogGroup
    Properties:
      LogGroupName: !Sub /aws/lambda/${AWS::StackName}-sweeper
      RetentionInDays: !Ref LogRetentionDays

  SweeperRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - {Effect: Allow, Action: "sts:AssumeRole", Principal: {Service: lambda.amazonaws.com}}
      Policies:
        - PolicyName: sweeper
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action: ["logs:CreateLogStream", "logs:PutLogEvents"]
                Resource: !GetAtt SweeperLogs.Arn
              - Effect: Allow
                Action: dynamodb:Query
                Resource: !Sub ${Table.Arn}/index/due
              # It looks at each queue in which a task waits. Queues hold ids, and no content.
              - Effect: Allow
                Action: dynamodb:Query
                Resource: !GetAtt Table.Arn
                Condition:
                  ForAllValues:StringLike:
                    dynamodb:LeadingKeys: [context/*, agent/*]
              - Effect: Allow
                Action: dynamodb:GetItem
                Resource: !GetAtt Table.Arn
                Condition:
                  ForAllValues:StringLike:
                    dynamodb:LeadingKeys: [config]
              - Effect: Allow
                Action: lambda:InvokeFunction
                Resource: !Sub arn:${AWS::Partition}:lambda:${AWS::Region}:${AWS::AccountId}:function:${AWS::StackName}-worker

  RotateToken:
    Type: AWS::Serverless::Function
    Metadata:
      BuildMethod: rust-cargolambda
      BuildProperties: {Binary: rotate-token}
    Properties:
      FunctionName: !Sub ${AWS::StackName}-rotate-token
      Description: Rotates a peer's token for Secrets Manager
      CodeUri: .
      MemorySize: 128
      Timeout: 30
      Role: !GetAtt RotateTokenRole.Arn
      LoggingConfig: {LogGroup: !Ref RotateTokenLogs}

  RotateTokenPermission:
    Type: AWS::Lambda::Permission
    Properties:
      FunctionName: !Ref RotateToken
      Action: lambda:InvokeFunction
      Principal: secretsmanager.amazonaws.com
      SourceAccount: !Ref AWS::AccountId

  RotateTokenLogs:
    Type: AWS::Logs::LogGroup
    Properties:
      LogGroupName: !Sub /aws/lambda/${AWS::StackName}-rotate-token
      RetentionInDays: !Ref LogRetentionDays

  RotateTokenRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - {Effect: Allow, Action: "sts:AssumeRole", Principal: {Service: lambda.amazonaws.com}}
      Policies:
        - PolicyName: rotate-token
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action: ["logs:CreateLogStream", "logs:PutLogEvents"]
                Resource: !GetAtt RotateTokenLogs.Arn
              - Effect: Allow
                Action: dynamodb:GetItem
                Resource: !GetAtt Table.Arn
                Condition:
                  ForAllValues:StringLike:
                    dynamodb:LeadingKeys: [config]
              - Effect: Allow
                Action: dynamodb:PutItem
                Resource: !GetAtt Table.Arn
                Condition:
                  ForAllValues:StringLike:
                    dynamodb:LeadingKeys: [tokens/*, audit/*]
              - Effect: Allow
                Action:
                  - secretsmanager:DescribeSecret
                  - secretsmanager:GetSecretValue
                  - secretsmanager:PutSecretValue
                  - secretsmanager:UpdateSecretVersionStage
                Resource: !Sub arn:${AWS::Partition}:secretsmanager:${AWS::Region}:${AWS::AccountId}:secret:${AWS::StackName}/*/peers/*
              - !If
                - HasKey
                - Effect: Allow
                  Action: ["kms:Decrypt", "kms:GenerateDataKey"]
                  Resource: !Ref KmsKeyArn
                  Condition:
                    StringEquals:
                      kms:ViaService: !Sub secretsmanager.${AWS::Region}.amazonaws.com
                - !Ref AWS::NoValue

  Notices:
    Type: AWS::SNS::Topic

  NoticesByEmail:
    Type: AWS::SNS::Subscription
    Condition: HasEmail
    Properties: {TopicArn: !Ref Notices, Protocol: email, Endpoint: !Ref AlarmEmail}

  # Alarms are most of an idle stack's cost, so this one stands for agent-card and ingress too:
  # when either fails or Lambda throttles it, the API counts a 5xx.
  ApiErrorsAlarm:
    Type: AWS::CloudWatch::Alarm
    Properties:
      AlarmDescription: Peers get 5xx answers. See the logs and throttles of ingress and agent-card.
      Namespace: AWS/ApiGateway
      MetricName: 5XXError
      Dimensions: [{Name: ApiName, Value: !Ref "AWS::StackName"}]
      Statistic: Sum
      Period: 300
      EvaluationPeriods: 1
      ComparisonOperator: GreaterThanThreshold
      Threshold: 0
      TreatMissingData: notBreaching
      AlarmActions: [!Ref Notices]

  WorkerErrorsAlarm:
    Type: AWS::CloudWatch::Alarm
    Properties:
      AlarmDescription: The worker failed or ran out of time. See its log.
      Namespace: AWS/Lambda
      MetricName: Errors
      Dimensions: [{Name: FunctionName, Value: !Ref Worker}]
      Statistic: Sum
      Period: 300
      EvaluationPeriods: 1
      ComparisonOperator: GreaterThanThreshold
      Threshold: 0
      TreatMissingData: notBreaching
      AlarmActions: [!Ref Notices]

  WorkerThrottlesAlarm:
    Type: AWS::CloudWatch::Alarm
    Properties:
      AlarmDescription: Lambda had no slot for the worker, so tasks wait. Raise its concurrency quota.
      Namespace: AWS/Lambda
      MetricName: Throttles
      Dimensions: [{Name: FunctionName, Value: !Ref Worker}]
      Statistic: Sum
      Period: 300
      EvaluationPeriods: 1
      ComparisonOperator: GreaterThanThreshold
      Threshold: 0
      TreatMissingData: notBreaching
      AlarmActions: [!Ref Notices]

  # Each run reports Errors, as 0 or 1. So no data means that the sweeper is throttled or that
  # nothing calls it, and one metric covers all three.
  SweeperAlarm:
    Type: AWS::CloudWatch::Alarm
    Properties:
      AlarmDescription: The sweeper failed or is not running. See its log, throttles and schedule.
      Namespace: AWS/Lambda
      MetricName: Errors
      Dimensions: [{Name: FunctionName, Value: !Ref Sweeper}]
      Statistic: Sum
      Period: 300
      # A new stack's sweeper has not run yet.
      WarmUpConfiguration: {WarmUpPeriodDurationInMinutes: 15}
      EvaluationPeriods: 1
      ComparisonOperator: GreaterThanThreshold
      Threshold: 0
      TreatMissingData: breaching
      AlarmActions: [!Ref Notices]

  # Writes only, since a partition takes a third as many of them as of reads. A throttled read or
  # index that outlasts its retries fails a function, which the other alarms see.
  TableThrottlesAlarm:
    Type: AWS::CloudWatch::Alarm
    Properties:
      AlarmDescription: DynamoDB throttled writes, so tasks are slow. See the table's metrics.
      Namespace: AWS/DynamoDB
      MetricName: WriteThrottleEvents
      Dimensions: [{Name: TableName, Value: !Ref Table}]
      Statistic: Sum
      Period: 300
      EvaluationPeriods: 1
      ComparisonOperator: GreaterThanThreshold
      Threshold: 0
      TreatMissingData: notBreaching
      AlarmActions: [!Ref Notices]

  RotateTokenErrorsAlarm:
    Type: AWS::CloudWatch::Alarm
    Properties:
      AlarmDescription: A token's rotation failed. See the log of rotate-token.
      Namespace: AWS/Lambda
      MetricName: Errors
      Dimensions: [{Name: FunctionName, Value: !Ref RotateToken}]
      Statistic: Sum
      Period: 300
      EvaluationPeriods: 1
      ComparisonOperator: GreaterThanThreshold
      Threshold: 0
      TreatMissingData: notBreaching
      AlarmActions: [!Ref Notices]

  StuckTasksAlarm:
    Type: AWS::CloudWatch::Alarm
    Properties:
      AlarmDescription: Work is over five minutes late. See the worker's log and throttles.
      Namespace: a2a-gateway
      MetricName: OverdueSeconds
      Dimensions: [{Name: Stack, Value: !Ref "AWS::StackName"}]
      Statistic: Maximum
      Period: 300
      EvaluationPeriods: 1
      ComparisonOperator: GreaterThanThreshold
      Threshold: 300
      TreatMissingData: notBreaching
      AlarmActions: [!Ref Notices]

  WebhooksGivenUpAlarm:
    Type: AWS::CloudWatch::Alarm
    Properties:
      AlarmDescription: A peer's webhook, or an approval's notice, kept failing and was given up. See the worker's log.
      Namespace: a2a-gateway
      MetricName: WebhooksGivenUp
      Dimensions: [{Name: Stack, Value: !Ref "AWS::StackName"}]
      Statistic: Sum
      Period: 300
      EvaluationPeriods: 1
      ComparisonOperator: GreaterThanThreshold
      Threshold: 0
      TreatMissingData: notBreaching
      AlarmActions: [!Ref Notices]

Outputs:
  BaseUrl:
    Description: What peers are given. Some clients need the trailing slash.
    Value: !If
      - HasDomain
      - !Sub https://${DomainName}/
      - !Sub https://${Api}.execute-api.${AWS::Region}.${AWS::URLSuffix}/v1/
  DomainTarget:
    Condition: HasDomain
    Description: Where the custom domain's DNS record must point.
    Value: !GetAtt Domain.RegionalDomainName
  TableName:
    Value: !Ref Table
  TopicArn:
    Description: Alarms and waiting approvals.
    Value: !Ref Notices
  RotateTokenArn:
    Description: The rotation function for peers' secrets.
    Value: !GetAtt RotateToken.Arn
  WorkerRoleArn:
    Description: For the resource policy of an agent in another account.
    Value: !GetAtt WorkerRole.Arn
