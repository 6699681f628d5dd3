//! Access tokens by OAuth's client-credentials grant, shared by all tasks of one client.

use std::sync::{Arc, MutexGuard, PoisonError};
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use domain::outbound::{NO_TOKEN, OAuthClient};
use domain::token::Token;
use domain::{Cause, Failure, Time};
use engine::ports::{Clock, ObtainedTokens, System};
use reqwest::header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE};
use reqwest::{Client, Response};
use serde_json::Value;
use tokio::sync::Mutex;
use url::form_urlencoded::{Serializer, byte_serialize};

use super::{Clients, ErrorReply, body, send_once};
use crate::{Credentials, RunEvent};

const TIMEOUT: Duration = Duration::from_secs(10);
/// For a token whose `expires_in` is not given. A 401 renews it sooner.
const USUAL_LIFE: Duration = Duration::from_mins(5);
/// A token is renewed this long before its end, or halfway if that is later.
const RENEW_AHEAD: Duration = Duration::from_mins(1);
/// How long a failure answers for the token endpoint, so that many tasks make one request.
const FAILURE_STANDS: Duration = Duration::from_secs(2);

/// All that decides which token is given, and by whom.
pub(super) type ClientKey = (OAuthClient, Token, Option<String>);
pub(super) type SharedToken = Arc<ClientToken>;

#[derive(Default)]
pub(super) struct ClientToken {
    held: std::sync::Mutex<Option<AccessToken>>,
    /// Locked while the endpoint is asked, so that calls which arrive together share one request.
    endpoint: Mutex<Endpoint>,
}

/// Its times are the calendar's, which goes on while Lambda is frozen.
#[derive(Clone)]
struct AccessToken {
    token: Token,
    renew_at: Time,
    expires: Time,
}

#[derive(Default)]
struct Endpoint {
    last_failure: Option<(TokenFailure, Time)>,
    /// It has refused HTTP Basic, and taken the secret in the form.
    wants_form: bool,
}

impl ClientToken {
    fn held(&self) -> MutexGuard<'_, Option<AccessToken>> {
        self.held.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Unless it has expired, or is the one that the agent has `refused`.
    fn usable(&self, refused: Option<&Token>) -> Option<AccessToken> {
        let mut held = self.held();
        held.take_if(|it| System.now() >= it.expires || Some(&it.token) == refused);
        held.clone()
    }
}

#[derive(Clone)]
enum TokenFailure {
    Passing(Option<Duration>, Cause),
    Lasting(Failure),
}

impl From<TokenFailure> for RunEvent {
    fn from(failure: TokenFailure) -> Self {
        match failure {
            TokenFailure::Passing(delay, cause) => Self::Busy(delay, cause),
            TokenFailure::Lasting(failure) => Self::Failed(failure),
        }
    }
}

pub(super) struct TokenSource {
    http: Client,
    client: OAuthClient,
    secret: Token,
    /// The id and the secret, for HTTP Basic.
    basic: Token,
    shared: SharedToken,
    obtained: ObtainedTokens,
}

impl TokenSource {
    pub(super) fn new(clients: &Clients, client: OAuthClient, credentials: &Credentials) -> Self {
        let secret = credentials.key.clone().unwrap_or_else(|| Token::new(""));
        // RFC 6749 §2.3.1 has each half form-encoded first.
        let halves = [client.client_id.as_str(), secret.reveal()];
        let halves = halves.map(|it| String::from_iter(byte_serialize(it.as_bytes())));
        let basic = Token::new(&STANDARD.encode(halves.join(":")));
        credentials.obtained.add(&basic);
        Self {
            basic,
            http: clients.get(&client.token_url, credentials.ca.as_deref()),
            shared: clients.token_of((client.clone(), secret.clone(), credentials.ca.clone())),
            obtained: credentials.obtained.clone(),
            client,
            secret,
        }
    }

    pub(super) async fn renew_now(&self) -> Result<(), RunEvent> {
        Ok(self.renew(&mut *self.shared.endpoint.lock().await).await.map(drop)?)
    }

    /// A current token, and not the one that the agent has `refused`.
    pub(super) async fn token(&self, refused: Option<&Token>) -> Result<Token, RunEvent> {
        let token = match (self.shared.usable(refused), self.shared.endpoint.try_lock()) {
            // While one call renews it, the others go on with it.
            (Some(held), Err(_)) => held.token,
            (_, Ok(mut endpoint)) => self.renew_if_due(&mut endpoint).await?,
            (None, Err(_)) => self.renew_if_due(&mut *self.shared.endpoint.lock().await).await?,
        };
        self.obtained.add(&token);
        Ok(token)
    }

    async fn renew_if_due(&self, endpoint: &mut Endpoint) -> Result<Token, TokenFailure> {
        let now = System.now();
        let fresh = self.shared.usable(None).filter(|held| now < held.renew_at);
        let outcome = match (fresh, endpoint.last_failure.clone()) {
            (Some(held), _) => Ok(held.token),
            (None, Some((failure, at))) if now < at + FAILURE_STANDS => Err(failure),
            _ => self.renew(endpoint).await,
        };
        // A token that could not be renewed serves to its end.
        outcome.or_else(|failure| self.shared.usable(None).map(|it| it.token).ok_or(failure))
    }

    async fn renew(&self, endpoint: &mut Endpoint) -> Result<Token, TokenFailure> {
        let (asked, outcome) = (System.now(), self.fetch(&mut endpoint.wants_form).await);
        endpoint.last_failure = outcome.as_ref().err().map(|it| (it.clone(), System.now()));
        let (token, life) = outcome?;
        let expires = asked + life;
        let renew_at = expires - RENEW_AHEAD.min(life / 2);
        *self.shared.held() = Some(AccessToken { token: token.clone(), renew_at, expires });
        Ok(token)
    }

    /// Each endpoint takes the secret in one of two ways, as its client was set up.
    async fn fetch(&self, wants_form: &mut bool) -> Result<(Token, Duration), TokenFailure> {
        let mut reply = self.ask(*wants_form).await?;
        if reply.as_ref().is_err_and(|refusal| matches!(refusal.status, 400 | 401 | 403)) {
            let other = self.ask(!*wants_form).await?;
            *wants_form ^= other.is_ok();
            // Of two refusals, the one that got past the client's secret says what is wrong.
            if other.is_ok() || reply.as_ref().is_err_and(blames_client) {
                reply = other;
            }
        }
        let json = match reply {
            Ok(response) => {
                body(response).await.map_err(|_| passing(None, Cause::saying("cut off")))?
            }
            Err(refusal @ ErrorReply { status: 408 | 429 | 500.., .. }) => {
                return Err(passing(refusal.retry_after, words(&refusal)));
            }
            Err(refusal) => return Err(lasting(words(&refusal))),
        };
        // This reply is never quoted, since it may hold a token.
        let json: Value = serde_json::from_slice(&json).unwrap_or_default();
        let token =
            json["access_token"].as_str().map(Token::new).filter(|it| !it.reveal().is_empty());
        let token = token.ok_or_else(|| lasting(Cause::saying("its reply has no access_token")))?;
        // Entra's v1 endpoint puts the number in quotes.
        let seconds =
            json["expires_in"].as_f64().or_else(|| json["expires_in"].as_str()?.parse().ok());
        let life = seconds.and_then(|it| Duration::try_from_secs_f64(it).ok());
        Ok((token, life.filter(|it| !it.is_zero()).unwrap_or(USUAL_LIFE)))
    }

    async fn ask(&self, in_form: bool) -> Result<Result<Response, ErrorReply>, TokenFailure> {
        let OAuthClient { token_url, client_id, parameters } = &self.client;
        let own = [("client_id", client_id.as_str()), ("client_secret", self.secret.reveal())];
        let form = Serializer::new(String::new())
            .append_pair("grant_type", "client_credentials")
            .extend_pairs(parameters)
            .extend_pairs(own.into_iter().filter(|_| in_form))
            .finish();
        let mut request = self.http.post(token_url.clone()).timeout(TIMEOUT).body(form);
        request = request.header(CONTENT_TYPE, "application/x-www-form-urlencoded");
        if !in_form {
            request = request.header(AUTHORIZATION, format!("Basic {}", self.basic.reveal()));
        }
        let request = request.header(ACCEPT, "application/json").into();
        send_once(request).await.map_err(|event| match event {
            RunEvent::Failed(failure) => lasting(*failure.cause.unwrap_or_default()),
            RunEvent::Lost(failure) => passing(None, *failure.cause.unwrap_or_default()),
            RunEvent::Busy(delay, cause) => passing(delay, cause),
            _ => passing(None, Cause::default()),
        })
    }
}

/// RFC 6749 §5.2 has the code in `error`, where other servers have their message.
fn words(refusal: &ErrorReply) -> Cause {
    let json: Value = serde_json::from_slice(&refusal.body).unwrap_or_default();
    let Some(code) = json["error"].as_str() else { return refusal.cause.clone() };
    let message = json["error_description"].as_str().unwrap_or_default().to_owned();
    Cause { status: Some(refusal.status), code: Some(code.to_owned()), message }
}

fn blames_client(refusal: &ErrorReply) -> bool {
    refusal.status != 400 || words(refusal).code.is_none_or(|code| code == "invalid_client")
}

fn passing(delay: Option<Duration>, cause: Cause) -> TokenFailure {
    let message = format!("at the token endpoint: {}", cause.message);
    TokenFailure::Passing(delay, Cause { message, ..cause })
}

fn lasting(cause: Cause) -> TokenFailure {
    TokenFailure::Lasting(Failure::from(NO_TOKEN).because(cause))
}
