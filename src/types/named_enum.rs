//! Enums whose variants have one spelling in flags, reports and case names.

macro_rules! named_enum {
    ($(#[$meta:meta])* $name:ident { $($(#[$doc:meta])* $variant:ident = $word:literal,)+ }) => {
        #[derive(
            Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord,
            serde::Serialize, serde::Deserialize, schemars::JsonSchema, clap::ValueEnum, strum::Display,
        )]
        $(#[$meta])*
        pub enum $name {
            $(
                #[serde(rename = $word)]
                #[value(name = $word)]
                $(#[$doc])*
                #[strum(serialize = $word)]
                $variant,
            )+
        }
    };
}
pub(crate) use named_enum;
