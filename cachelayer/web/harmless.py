"""Names that say nothing about who is asking. Each may end in `*`. Any other name goes into the key."""

from cachelayer.serialization.page_urls import TRACKING_PARAMETERS

HEADERS = """
    accept accept-charset accept-encoding connection dnt from keep-alive priority purpose referer save-data
    sec-ch-* sec-fetch-* sec-gpc sec-purpose sec-speculation-tags te upgrade upgrade-insecure-requests
    http2-settings user-agent x-client-data x-moz x-purpose proxy-connection postman-token early-data

    forwarded via x-forwarded-for x-forwarded-server x-original-forwarded-for x-real-ip x-client-ip
    true-client-ip cf-connecting-ip cf-connecting-ipv6 cf-pseudo-ipv4 fastly-client-ip fly-client-ip
    do-connecting-ip x-azure-clientip x-azure-socketip x-envoy-external-address x-vercel-forwarded-for
    cloudfront-viewer-address cdn-loop client-ip x-vercel-proxied-for fastly-orig-accept-encoding

    traceparent tracestate baggage b3 x-b3-* sentry-trace x-datadog-* newrelic x-newrelic-* uber-trace-id
    request-id request-context x-request-id x-correlation-id x-request-start x-queue-start x-amzn-trace-id
    x-amz-cf-id x-cloud-trace-context cf-ray cf-request-id cf-ew-via fastly-ff fastly-client x-timer x-varnish
    akamai-origin-hop fly-request-id fly-region x-azure-ref x-azure-requestchain x-vercel-id
    x-envoy-attempt-count x-envoy-expected-rq-timeout-ms x-envoy-internal connect-time total-route-time
    x-arr-log-id x-appgw-trace-id x-vercel-proxy-signature
"""

COOKIES_BY_VENDOR = {
    # Consent
    "Axeptio": "axeptio_cookies axeptio_authorized_vendors axeptio_all_vendors",
    "Borlabs": "borlabs-cookie",
    "Civic": "CookieControl",
    "Commanders Act": "TC_PRIVACY TC_PRIVACY_CENTER TCPID",
    "Complianz": "cmplz_*",
    "consentmanager": "__cmpconsent* __cmpcc* __cmpcvc* __cmpcpc*",
    "Cookie Information": "CookieInformationConsent",
    "Cookie-Script": "CookieScriptConsent",
    "Cookiebot": "CookieConsent CookieConsentBulkTicket",
    "CookieFirst": "cookiefirst-consent cookiefirst-id",
    "CookieHub": "cookiehub",
    "CookieYes": "cookieyes-consent cky-consent cky-action cookielawinfo-checkbox-* CookieLawInfoConsent",
    "Didomi": "didomi_token didomi_dcs",
    "Google Funding Choices": "FCCDCF FCNEC",
    "IAB": "euconsent-v2 eupubconsent-v2 usprivacy addtl_consent",
    "iubenda": "_iub_cs-* _iub_previous_preference_id",
    "Ketch": "_ketch_consent_v1_ _swb _swb_consent_",
    "OneTrust": "OptanonConsent OptanonAlertBoxClosed OTAdditionalConsentString OTGPPConsent",
    "Osano": "osano_consentmanager* cookieconsent_status",
    "Sourcepoint": "_sp_su _sp_v1_* _sp_user_consent_*",
    "tarteaucitron": "tarteaucitron",
    "TrustArc": (
        "notice_behavior notice_gdpr_prefs notice_preferences cmapi_cookie_privacy cmapi_gtm_bl TAsessionID"
    ),
    # Payment and fraud checks
    "Forter": "forterToken ftr_ncd ftr_blst_1h",
    "PayPal": "__paypal_storage__",
    "Razorpay": "rzp_checkout_anon_id rzp_unified_session_id",
    "Riskified": "rskxRunCookie rCookie lastRskxRun",
    "Stripe": "__stripe_mid __stripe_sid",
    # Chat, support and surveys
    "Beamer": "_BEAMER_*",
    "Channel Talk": "ch-veil-id ch-session-*",
    "Crisp": "crisp-client*",
    "Drift": "drift_aid driftt_aid drift_campaign_refresh",
    "Freshworks": "_fw_crm_v",
    "Help Scout": "hs-beacon-*",
    "Intercom": "intercom-id-* intercom-session-* intercom-device-id-*",
    "LiveChat": "__lc_cid __lc_cst __lc2_cid __lc2_cst",
    "LivePerson": "LPVID LPSID-*",
    "Olark": "olfsk hblid wcsid _okdetect _oklv _okbk",
    "Qualtrics": "QSI_*",
    "Smartsupp": "ssupp.vid ssupp.visits",
    "tawk.to": "TawkConnectionTime twk_idm_key twk_uuid_* __tawkuuid",
    "Tidio": "tidio_state_*",
    "Zendesk": "__zlcmid __zlcprivacy",
    "Zoho": "zabUserId zps-tgr-dts",
    # Analytics and monitoring
    "Adobe": "s_cc s_sq s_fid s_vi s_ecid s_ppv s_ppvl s_nr s_nr30 s_tp s_ips AMCV_* AMCVS_* kndctr_*",
    "Amplitude": "amp_* AMP_* amplitude_id*",
    "Azure Application Insights": "ai_user ai_session",
    "Baidu": "Hm_lvt_* Hm_lpvt_* HMACCOUNT",
    "Chartbeat": "_chartbeat* _cb_ls _cb_svref",
    "Clarity": "_clck _clsk",
    "Clicky": "_jsuid",
    "Contentsquare": "_cs_c _cs_id _cs_s _cs_ex _cs_mk* _cs_cvars",
    "Crazy Egg": "_ce.* cebs cebsp_ _CEFT",
    "Datadog": "_dd_s",
    "Dynatrace": "dtCookie* dtPC* dtSa* dtLatC* rxVisitor* rxvt*",
    "FullStory": "fs_uid fs_lua fs_cid",
    "Google Analytics": "_ga _ga_* _gid _gat _gat_* _gac_* _dc_gtm_* __utm* FPID FPLC FPGSID",
    "Heap": "_hp2_* _hp5_*",
    "Hotjar": "_hj*",
    "Inspectlet": "__insp_*",
    "LogRocket": "_lr_tabs_* _lr_hb_* _lr_uf_*",
    "Lucky Orange": "_lo_uid _lo_v _lorid lo-uid lo-visits",
    "Matomo and Piwik PRO": (
        "_pk_* mtm_* stg_traffic_source_priority stg_last_interaction stg_returning_visitor"
    ),
    "Mixpanel": "mp_*",
    "Parse.ly": "_parsely_*",
    "Pendo": "_pendo_*",
    "Piano": "_pcid _pctx _pprv pa_vid atuserid",
    "PostHog": "ph_phc_*",
    "Quantum Metric": "QuantumMetricSessionID QuantumMetricUserID",
    "RudderStack": "rl_anonymous_id rl_page_init_referrer rl_page_init_referring_domain",
    "Segment": "ajs_anonymous_id",
    "Siteimprove": "nmstat",
    "Snowplow": "_sp_id.* _sp_ses.*",
    "Sourcebuster": "sbjs_*",
    "Tealium": "utag_main*",
    "Yandex": "_ym_*",
    # A/B testing
    "AB Tasty": "ABTasty ABTastySession",
    "Adobe Target": "mboxEdgeCluster at_check",
    "Convert": "_conv_v _conv_s _conv_r _conv_sptest",
    "Dynamic Yield": "_dy_* _dyid _dyjsession _dycnst _dycst _dyfs",
    "Google Optimize": "_gaexp _gaexp_rc _opt_awcid _opt_awmid _opt_awgid _opt_awkid _opt_utmc _opt_expid",
    "Kameleoon": "kameleoonVisitorCode",
    "Optimizely": "optimizelyEndUserId optimizelySession optimizelyOptOut optimizelyDomainTestCookie",
    "VWO": "_vwo* _vis_opt_*",
    # Advertising and marketing
    "6sense": "_gd_visitor _gd_session _gd_svisitor _an_uid",
    "AdRoll": "__adroll* __ar_v4",
    "Attentive": "__attentive_* _attn_",
    "Bazaarvoice": "BVBRANDID BVBRANDSID",
    "Braze": "ab.storage.*",
    "Criteo": "cto_bundle cto_bidid cto_dna_bundle cto_optout",
    "Customer.io": "_cioanonid",
    "Google Ads": "_gcl_* __gads __gpi __gpi_optout __eoi __gsas FPAU FPGCLAW FPGCLDC",
    "HubSpot": "__hs* hubspotutk messagesUtk",
    "impact.com": "IR_gbd IR_PI",
    "Klaviyo": "__kla_id",
    "Leadfeeder": "_lfa",
    "LinkedIn": "li_fat_id li_sugr ln_or",
    "LiveIntent": "_lc2_fpi* _li_dcdm_c",
    "LiveRamp": "_lr_env_src_ats _lr_retry_request _lr_sampling_rate _lr_geo_location",
    "Lotame": "_cc_id panoramaId panoramaId_expiry panoramaIdType",
    "Mailchimp": "mailchimp_landing_site MCPopupClosed MCPopupSubscribed",
    "Marketo": "_mkto_trk _biz_uid _biz_nA _biz_pendingA _biz_flagsA",
    "Meta": "_fbp _fbc",
    "Microsoft Ads": "_uetsid _uetvid _uetmsclkid",
    "OptinMonster": "_omappvp _omappvs",
    "Outbrain": "dicbo_id",
    "Permutive": "permutive-id",
    "Pinterest": "_pin_unauth _epik _derived_epik _pinterest_ct_ua",
    "Prebid": "_pubcid _pubcid_cst _sharedid _sharedid_cst _pbjs_userid_consent_data pbjs-unifiedid*",
    "Quantcast": "__qca",
    "Reddit": "_rdt_uuid _rdt_cid",
    "Snap": "_scid _scid_r _sctr _ScCbts",
    "Taboola": "trc_cookie_storage",
    "TikTok": "_ttp _tt_enable_cookie ttcsid*",
    "X": "_twclid _twpid",
    "Yahoo Japan": "_yjsu_yjad _ycl_* _yjr_yjad",
    "Yotpo": "yotpo_pixel",
    # Korean services
    "Airbridge": "ab180ClientId airbridge_session airbridge_referrer_campaign_params*",
    "Kakao": "__T_ __T_SECURE _T_ANO adfit_sdk_id",
    "Naver": "wcs_bt _fwb NA_SA NA_SAC NA_SAS NA_CO NVADID",
    # Load balancers and bot checks
    "Akamai": "_abck ak_bmsc bm_sz bm_sv bm_mi bm_so bm_lso",
    "AWS": "AWSALB AWSALBCORS AWSALBTG AWSALBTGCORS AWSELB AWSELBCORS aws-waf-token",
    "Azure": "ARRAffinity* ApplicationGatewayAffinity* ASLBSA ASLBSACORS",
    "cachelayer": "cachelayer_room_*",
    "Cloudflare": "__cf_bm __cflb __cfruid __cfwaitingroom _cfuvid cf_clearance",
    "DataDome": "datadome",
    "Google Cloud": "GCLB",
    "HUMAN": "_px2 _px3 _pxvid _pxhd _pxde pxcts",
    "Imperva": "incap_ses_* visid_incap_* nlbi_* reese84",
}
"""Only names that belong to one vendor. An app could use a generic name, such as `uid`, for a login."""

COOKIES = " ".join(COOKIES_BY_VENDOR.values())

QUERY = TRACKING_PARAMETERS

ADDRESS_HEADERS = "host x-forwarded-host x-forwarded-port x-forwarded-prefix x-forwarded-proto"
"""Part of the URL, so in the key of a public page too."""

IMPERSONAL_HEADERS = """
    accept-language content-type origin range if-range x-requested-with hx-* turbo-frame x-inertia*
    x-forwarded-scheme x-forwarded-ssl x-scheme cf-visitor cf-ipcountry cloudfront-* fastly-ssl
    fly-forwarded-*
"""
"""In the key, since middleware may act on them, but no sign of credentials."""

IDENTITY_HEADERS = "cloudfront-viewer-cert-*"
"""Credentials, though a pattern above covers them."""

CACHE_HEADERS = "if-none-match if-modified-since cache-control pragma"
"""Addressed to the cache. The view never sees them, so it always makes a whole page."""

CONTEXT_PACKAGES = """
    anyio asgiref cachelayer fastapi flask numpy pydantic sniffio sqlmodel starlette trio
    asgi_correlation_id auditlog ddtrace django_guid elasticapm loguru opentelemetry sentry_sdk structlog
"""
"""The context variables that these define are for their own workings, or for logs and traces."""

CONTEXT_NAMES = (
    "cachelayer_* flask.* structlog_* datadog_* ddtrace.* numpy.* current_allocator *warnings_context"
)
"""Context variables that are made in C or at run time, or that are too common to look up."""

REQUEST_IDS = "request_id x_request_id correlation_id x_correlation_id trace_id span_id traceparent"
"""Context variables and their items, also in spellings such as `X-Request-ID` and `request_id_var`."""
