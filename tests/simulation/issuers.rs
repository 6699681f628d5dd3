//! An issuer's keys in virtual time: when they change, how long a call waits, and how often many
//! instances fetch them. A token here is only the id of its key.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use domain::auth::Presented;
use domain::identity::{Claims, Identity, Issuer, TokenRefusal, VerifiedJwt};
use domain::issuer_keys::{KeyMaterial, PublicKey, Published};
use domain::token::Token;
use domain::{Tenant, Time};
use engine::ports::{
    CallError, Invoker, IssuerClient, Job, JwtVerifier, Ports, Reports, WorkerPorts,
};
use engine::worker::{Reporter, Worker};
use engine::{Engine, ServiceError};
use futures_util::future::join_all;
use serde_json::json;
use tokio::time::{Instant, sleep};

use crate::agents::Network;
use crate::gateway::Gateway;
use crate::process::{Process, Role};
use crate::setup::{PEERS, TENANTS, token};
use crate::world::World;

const SECOND: Duration = Duration::from_secs(1);
const URL: &str = "https://id.example/";

#[derive(Default)]
struct Provider {
    /// Unset while it hangs.
    key: Option<&'static str>,
    takes: Duration,
    fetches: u64,
}

#[derive(Clone)]
struct Company {
    world: Arc<World>,
    provider: Arc<Mutex<Provider>>,
}

fn claims() -> Claims {
    Claims::from_iter([("iss".to_owned(), json!(URL)), ("sub".to_owned(), json!("ada"))])
}

fn jwt(key: &str) -> Token {
    Token::new(&format!("a token that is signed by {key}"))
}

impl JwtVerifier for Company {
    fn unverified_claims(&self, token: &Token) -> Option<Claims> {
        token.reveal().starts_with("a token").then(claims)
    }

    fn verify(
        &self,
        token: &Token,
        _: &Issuer,
        keys: &Published,
    ) -> Result<VerifiedJwt, TokenRefusal> {
        let signer =
            keys.keys.iter().find(|key| key.kid.as_deref().map(jwt).as_ref() == Some(token));
        let verified =
            |_| VerifiedJwt { subject: "ada".into(), expires: Time::NEVER, claims: claims() };
        signer.map(verified).ok_or(TokenRefusal::UnknownKey)
    }
}

#[async_trait]
impl IssuerClient for Company {
    async fn keys(&self, _: &Issuer) -> Result<Published, String> {
        self.provider.lock().unwrap().fetches += 1;
        let takes = self.provider.lock().unwrap().takes;
        sleep(takes).await;
        let Some(id) = self.provider.lock().unwrap().key else {
            return std::future::pending().await;
        };
        let material = KeyMaterial::Rsa { n: String::new(), e: String::new() };
        Ok(Published {
            issuer: URL.into(),
            keys: vec![PublicKey { kid: Some(id.into()), alg: None, material }],
        })
    }

    async fn token_url(&self, _: &Issuer) -> Result<Option<url::Url>, String> {
        Ok(None)
    }
}

#[async_trait]
impl Invoker for Company {
    async fn invoke(&self, job: &Job) -> Result<(), ServiceError> {
        let process = Process::new(&self.world, Role::Worker);
        let (network, issuers) = (Arc::new(Network(process.clone())), Arc::new(self.clone()));
        let ports = WorkerPorts {
            backends: network.clone(),
            issuers,
            webhooks: network.clone(),
            approvers: network.clone(),
            notifier: network,
            own_url: String::new(),
        };
        let (worker, job) = (Worker::new(process.ports(), ports), job.clone());
        tokio::spawn(async move { worker.handle(job, Reporter::default(), Time::NEVER, "").await });
        Ok(())
    }

    async fn call(&self, _: &Job) -> Result<Reports, CallError> {
        Err(CallError::Throttled)
    }
}

impl Company {
    /// The first peer has an identity beside its token. The issuer's key is `first`.
    async fn new() -> Self {
        let (name, peer) =
            ("corp".parse::<domain::IssuerName>().unwrap(), PEERS[0].parse().unwrap());
        let issuer =
            json!({ "url": URL, "audiences": [], "scopes": [], "peers": { PEERS[0]: claims() } });
        let issuers = [(name.clone(), serde_json::from_value(issuer).unwrap())];
        let Gateway { world, .. } = Gateway::with(|config| config.issuers = issuers.into()).await;
        let (store, tenant) =
            (&Process::new(&world, Role::Operator).engine().store, Tenant::default());
        let mut peer = store.peers.get(&tenant, &peer).await.unwrap().unwrap();
        peer.settings.identity = Some(Identity { issuer: name, claims: claims() });
        store.peers.put(&tenant, &peer).await.unwrap();
        Self {
            world,
            provider: Mutex::new(Provider { key: Some("first"), takes: SECOND / 4, fetches: 0 })
                .into(),
        }
    }

    fn instance(&self) -> Engine {
        let (jwts, invoker) = (Arc::new(self.clone()), Arc::new(self.clone()));
        Engine::new(Ports { jwts, invoker, ..Process::new(&self.world, Role::Ingress).ports() })
    }

    fn publish(&self, key: Option<&'static str>) {
        self.provider.lock().unwrap().key = key;
    }

    fn fetches(&self) -> u64 {
        self.provider.lock().unwrap().fetches
    }
}

/// The call's HTTP status, and how long it took.
async fn call(engine: &Engine, token: Token) -> (u16, Duration) {
    let began = Instant::now();
    let outcome = engine.authenticate(&Tenant::default(), Some(Presented::Bearer(token))).await;
    (outcome.map_or_else(|error| error.kind.http_status(), |_| 200), began.elapsed())
}

/// Calls every `gap` until the status is another, and returns that with the time that has passed.
async fn next_status(engine: &Engine, key: &str, gap: Duration) -> (u16, Duration) {
    let (began, first) = (Instant::now(), call(engine, jwt(key)).await.0);
    while began.elapsed() < Duration::from_hours(24) {
        sleep(gap).await;
        match call(engine, jwt(key)).await.0 {
            status if status == first => {}
            status => return (status, began.elapsed()),
        }
    }
    panic!("it is always {first}")
}

#[tokio::test(start_paused = true)]
async fn instances_that_start_together_share_one_fetch() {
    let company = Company::new().await;
    let instances = Vec::from_iter((0..20).map(|_| company.instance()));
    let calls = instances.iter().flat_map(|it| [it; 5]).map(|it| call(it, jwt("first")));
    assert!(join_all(calls).await.iter().all(|(status, took)| *status == 200 && *took < SECOND));
    assert_eq!(company.fetches(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_flood_of_unknown_keys_makes_one_fetch_in_20_s_and_holds_up_no_known_key() {
    let company = Company::new().await;
    let instances = Vec::from_iter((0..10).map(|_| company.instance()));
    for second in 0..100 {
        let unknown = instances.iter().map(|it| call(it, jwt(&format!("invented {second}"))));
        let known = call(&instances[0], jwt("first"));
        let (unknown, known, ()) = tokio::join!(join_all(unknown), known, sleep(SECOND));
        assert!(unknown.iter().all(|(status, _)| *status == 401), "{second}: {unknown:?}");
        assert!(known.0 == 200 && (second == 0 || known.1 < SECOND / 10), "{second}: {known:?}");
    }
    assert_eq!(company.fetches(), 5);
}

#[tokio::test(start_paused = true)]
async fn a_new_key_works_within_20_s_and_a_withdrawn_one_stops_within_10_minutes() {
    for gap in [SECOND, 299 * SECOND, 601 * SECOND] {
        let company = Company::new().await;
        let (early, late) = (company.instance(), company.instance());
        assert_eq!(call(&early, jwt("first")).await.0, 200);
        company.publish(Some("second"));
        let (status, after) = next_status(&early, "first", gap).await;
        assert!(status == 401 && after - gap < 600 * SECOND, "{gap:?}: {after:?}");

        company.publish(Some("third"));
        sleep(20 * SECOND).await;
        assert_eq!(
            (call(&late, jwt("third")).await.0, call(&early, jwt("third")).await.0),
            (200, 200)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn an_issuer_that_hangs_costs_a_call_4_s_and_only_after_six_hours() {
    let company = Company::new().await;
    let engine = company.instance();
    assert_eq!(call(&engine, jwt("first")).await.0, 200);
    company.publish(None);
    for _ in 0..359 {
        sleep(60 * SECOND).await;
        let (status, took) = call(&company.instance(), jwt("first")).await;
        assert!(status == 200 && took < SECOND / 10, "{status}, {took:?}");
    }
    assert_eq!(next_status(&engine, "first", SECOND).await.0, 503);

    sleep(20 * SECOND).await;
    let waiting = join_all((0..50).map(|_| call(&engine, jwt("first"))));
    let (waiting, other) = tokio::join!(waiting, call(&engine, token(TENANTS[0], PEERS[0])));
    assert!(waiting.iter().all(|(status, took)| *status == 503 && took.as_millis() < 4400));
    assert!(other.0 == 200 && other.1 < SECOND / 10);

    company.publish(Some("first"));
    let (status, after) = next_status(&engine, "first", SECOND).await;
    assert!(status == 200 && after < 21 * SECOND, "{after:?}");
}

#[tokio::test(start_paused = true)]
async fn keys_that_come_too_late_for_one_call_serve_its_retry() {
    let company = Company::new().await;
    company.provider.lock().unwrap().takes = 6 * SECOND;
    let engine = company.instance();
    assert_eq!(call(&engine, jwt("first")).await.0, 503);
    sleep(5 * SECOND).await;
    assert_eq!((call(&engine, jwt("first")).await.0, company.fetches()), (200, 1));
}
