//! Finds an argument through which a database transaction may be passed.
//!
//! Its commit comes after the function returns. A macro sees only names, so it goes by those that
//! sqlx, diesel, SeaORM, rusqlite and tokio-postgres use.

use syn::visit_mut::{self, VisitMut};
use syn::{Error, GenericArgument, Ident, PathArguments, Result, Type};

use crate::function::Function;
use crate::syntax::ungroup_type;

const FIX: &str = "hold the guard from `invalidate_on_drop` across the commit";

#[derive(Default)]
struct Find {
    transaction: Option<Ident>,
    /// It may be inside a transaction, or not.
    connection: Option<Ident>,
}

impl VisitMut for Find {
    fn visit_path_segment_mut(&mut self, segment: &mut syn::PathSegment) {
        let name = segment.ident.to_string();
        // The lifetime tells a database's transaction from a user's own type of that name.
        let has_lifetime = matches!(&segment.arguments, PathArguments::AngleBracketed(arguments) if matches!(arguments.args.first(), Some(GenericArgument::Lifetime(_))));
        if name == "DatabaseTransaction" || has_lifetime && name.ends_with("Transaction") {
            self.transaction = Some(segment.ident.clone());
        } else if has_lifetime && (name.ends_with("Tx") || name.ends_with("Txn")) {
            self.connection = Some(segment.ident.clone());
        }
        visit_mut::visit_path_segment_mut(self, segment);
    }

    fn visit_type_reference_mut(&mut self, reference: &mut syn::TypeReference) {
        if let Type::Path(path) = ungroup_type(&reference.elem)
            && let Some(last) = path.path.segments.last()
        {
            let name = last.ident.to_string();
            let is_connection = match reference.mutability {
                Some(_) => ["Connection", "Conn", "Transaction", "Tx", "Txn"]
                    .iter()
                    .any(|end| name.ends_with(end)),
                None => name == "Connection",
            };
            self.connection = self.connection.take().or(is_connection.then(|| last.ident.clone()));
        }
        visit_mut::visit_type_reference_mut(self, reference);
    }

    fn visit_trait_bound_mut(&mut self, bound: &mut syn::TraitBound) {
        const TRAITS: [&str; 6] = [
            "Executor",
            "Acquire",
            "GenericClient",
            "ConnectionTrait",
            "TransactionTrait",
            "Connection",
        ];
        let last = bound.path.segments.last().map(|last| &last.ident);
        self.connection = self.connection.take().or(last
            .filter(|name| TRAITS.iter().any(|end| name.to_string().ends_with(end)))
            .cloned());
        visit_mut::visit_trait_bound_mut(self, bound);
    }
}

/// With `autocommit`, the user vouches that no connection is inside a transaction.
pub(crate) fn refuse(function: &Function, autocommit: bool, why: &str) -> Result<()> {
    let mut find = Find::default();
    function.args.iter().for_each(|arg| find.visit_type_mut(&mut arg.ty.clone()));
    find.visit_generics_mut(&mut function.item.sig.generics.clone());
    match find {
        Find { transaction: Some(name), .. } => {
            Err(Error::new_spanned(name, format!("{why}; instead, {FIX}")))
        }
        Find { connection: Some(name), .. } if !autocommit => Err(Error::new_spanned(
            name,
            format!(
                "this may be a transaction, and {why}; if it never is, add `autocommit`; if it may be, take a pool, or {FIX}"
            ),
        )),
        _ => Ok(()),
    }
}
